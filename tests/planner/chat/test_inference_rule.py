"""A response's targets are what the model must write after its prompt at inference, through its stop."""

import pytest
from support.chats import WEATHER, call, chat, shown

from planfeed.formats import PlanfeedError

PROMPT = "{{ '<assistant>' if add_generation_prompt }}"
CALLS = "{% for it in m.tool_calls or [] %}<call>{{ it.function.arguments | tojson }}</call>{% endfor %}"
CALL = chat("q", "", tool_calls=[call({"n": 1})])
TOOL_USE = [*CALL, {"role": "tool", "content": "sun"}, {"role": "assistant", "content": "a"}]
CALLED = '<user>q<end><assistant>{<call>{"n": 1}</call><end>}'


def loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each(body):
    return loop("<{{ m.role }}>" + body + "<end>")


def one(messages, template, **config):
    [text] = shown([{"messages": messages}], template=template, **config)
    return text


@pytest.mark.parametrize(
    ("opening", "prompt", "expected"),
    [
        ("</think>", "<think>", "{</think>a<end>}"),
        ("<think></think>", "<think>\n", "<think>{</think>a<end>}"),
        ("<text>", "<think></think>", "{<text>a<end>}"),
    ],
)
def test_all_that_the_prompt_does_not_write_is_a_target(opening, prompt, expected):
    template = each("{{ opening if m.role == 'assistant' }}{{ m.content }}") + PROMPT
    template += "{{ prompt if add_generation_prompt }}"
    text = one(chat("q", "a"), template, template_kwargs={"opening": opening, "prompt": prompt})
    assert text == "<user>q<end><assistant>" + expected


def test_a_result_that_is_written_in_the_assistant_s_turn_is_no_target():
    template = loop(
        "{% if m.role == 'user' %}<user>{{ m.content }}<assistant>{% elif m.role == 'tool' %}"
        "({{ m.content }}){% else %}{{ m.content }}" + CALLS + "{{ '<end>' if not m.tool_calls }}{% endif %}"
    )
    assert one(TOOL_USE, template) == '<user>q<assistant>{<call>{"n": 1}</call>}(sun){a<end>}'


def test_a_final_call_ends_as_it_does_before_a_result():
    template = loop("<{{ m.role }}>{{ m.content }}" + CALLS) + PROMPT
    called = '<user>q<assistant>{<call>{"n": 1}</call><tool>}'
    assert one(TOOL_USE, template, eos=True) == called + "sun<assistant>{a$}"
    assert one(CALL, template, eos=True) == called


def test_a_template_may_always_open_a_response():
    template = each("{{ '<text>' if m.role == 'assistant' and m.content }}{{ m.content }}" + CALLS)
    expected = CALLED + "<tool>sun<end><assistant>{<text>a<end>}<assistant>"
    assert one(TOOL_USE, template + "<assistant>") == expected


def test_a_template_that_gathers_its_text_is_read_the_slow_way_with_the_record_s_tools():
    template = (
        "{% set all = namespace(text=tools[0].function.name) %}"
        + loop("{% set all.text = all.text ~ '<' ~ m.role ~ '>' ~ m.content ~ '<end>' %}")
        + "{{ all.text }}"
        + PROMPT
    )
    records = [{"messages": [*chat("q", "a", weight=0), *chat("a", "q", "r", "")], "tools": [WEATHER]}]
    assert shown(records, template=template) == [
        "weather<user>q<end><assistant>a<end><user>a<end><assistant>{q<end>}<user>r<end><assistant>{<end>}"
    ]
    with pytest.raises(PlanfeedError, match="it has no tools"):
        one(chat("q", "a"), template)


def test_arguments_as_json_text_give_the_call_that_an_object_gives():
    template = each(
        "{{ m.content }}{% for it in m.tool_calls %}{% set given = it.function.arguments %}"
        "{{ given if given is string else given.values() | join }}{% endfor %}"
    )
    records = [{"messages": chat("q", "", tool_calls=[call(given)])} for given in ({"n": 1}, '{"n": 1}')]
    assert shown(records, template=template + PROMPT) == ["<user>q<end><assistant>{1<end>}"] * 2


@pytest.mark.parametrize("has_no_text", ["m.content is none", "m.get('content') is none", "not m.content"])
def test_calls_that_a_template_writes_only_without_text_are_never_dropped(has_no_text):
    template = each("{% if " + has_no_text + " %}" + CALLS + "{% else %}{{ m.content }}{% endif %}") + PROMPT
    assert one(CALL, template) == CALLED
    with pytest.raises(PlanfeedError, match="has text and tool calls"):
        one([CALL[0], CALL[1] | {"content": "Let me see."}], template)


def test_a_template_may_print_its_tools_as_python_does():
    template = "{{ tools if tools }}" + each("{{ m.content }}" + CALLS) + PROMPT
    assert shown([{"messages": CALL, "tools": [WEATHER]}], template=template)[0].endswith(CALLED)


def test_reasoning_is_the_same_as_a_part_and_under_a_key():
    parts = each(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for it in m.content %}"
        "{{ '(' + it.thinking + ')' if it.thinking else it.text }}{% endfor %}{% endif %}"
    )
    key = each("{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}")
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]
    records = [{"messages": chat("q", content)}, {"messages": chat("q", "a", reasoning_content="hm")}]
    for template in parts, key:
        assert shown(records, template=template + PROMPT) == ["<user>q<end><assistant>{(hm)a<end>}"] * 2
