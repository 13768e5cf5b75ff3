"""A response's targets are what the model must write after its prompt at inference, through its stop."""

import pytest
from support.chats import WEATHER, call, chat, notes, shown

from planfeed.formats import PlanfeedError
from planfeed.formats.plan import ingest_notes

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


@pytest.mark.slow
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


@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("filled", ["reasoning_content", "thinking", "reasoning"])
def test_an_empty_key_does_not_hide_the_reasoning_under_another(filled, read):
    keys = {"reasoning_content": "", "thinking": "", "reasoning": "", filled: "hm"}
    template = each(f"{{{{ m.{read} }}}}{{{{ m.content }}}}") + PROMPT
    [text] = shown([{"messages": chat("q", "a", **keys)}], template=template)
    assert text == "<user>q<end><assistant>{hma<end>}"


def tagged(answer):
    """A template that writes the assistant's messages so, with [ and ] for the tags and A for the content."""
    for short, long in ("[", "{% generation %}"), ("]", "{% endgeneration %}"), ("A", "{{ m.content }}"):
        answer = answer.replace(short, long)
    return loop("{% if m.role == 'user' %}<user>{{ m.content }}<end> {% else %}" + answer + "{% endif %}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "expected", "note"),
    [
        ("<assistant>[A<end>] ", "<assistant>{a<end>} ", None),
        ("[<assistant>A<end> ]", "<assistant>{a<end>} ", None),
        ("<assistant>So: [A<end>] ", "<assistant>So: {a<end>} ", ingest_notes.TAGS_ON_LESS),
        ("[<assistant>A]!?[<end>] ", "<assistant>{a}!?{<end>} ", ingest_notes.TAGS_ON_LESS),
        (
            "<assistant>[A<end> {{ '<eos>' if loop.last }}]",
            "<assistant>{a<end> <eos>}",
            ingest_notes.TAGS_ON_MORE,
        ),
    ],
)
def test_tags_give_the_rule_s_targets_or_a_note_whose_remedy_does(answer, expected, note):
    assert one(chat("q", "a"), tagged(answer) + PROMPT) == "<user>q<end> " + expected
    assert notes() == ({note: 1} if note else {})
    untagged = one(chat("q", "a"), tagged(answer.replace("[", "").replace("]", "")) + PROMPT)
    assert (untagged == "<user>q<end> " + expected) == (note is None)
    assert notes() == {}


def test_tags_that_pick_the_last_response_are_noted():
    template = tagged("<assistant>{% if loop.last %}[A<end>]{% else %}A<end>{% endif %} ") + PROMPT
    assert one(chat("q", "a", "r", "b"), template).count("{") == 1
    assert notes() == {ingest_notes.TAGS_ON_LESS: 1}


def test_reasoning_outside_the_tags_is_noted_and_the_remedy_trains_on_it():
    thought = "{{ m.reasoning_content }}</think>"
    template = tagged(
        "<assistant><think>{% if enable_thinking %}[" + thought + "A<end>]"
        "{% else %}" + thought + "[A<end>]{% endif %} "
    )
    template += (
        "{{ '<assistant><think>' ~ ('' if enable_thinking else '</think>') if add_generation_prompt }}"
    )
    messages = chat("q", "a", reasoning_content="hm")
    assert one(messages, template).endswith("<think>hm</think>{a<end>} ")
    assert notes() == {ingest_notes.UNTAGGED_REASONING: 1}
    assert one(messages, template, template_kwargs={"enable_thinking": True}).endswith("{hm</think>a<end>} ")
    assert notes() == {}


def switched(condition):
    """A template whose generation prompt writes an empty reasoning block on a condition."""
    prompt = "{{ '<think></think>' if add_generation_prompt and (" + condition + ") }}"
    return each("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}") + PROMPT + prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "system", "keys", "prompted"),
    [
        ("'/no_think' in messages[0].content", "/no_think", {}, "abc"),
        ("messages[0].content | length == 2", "ss", {}, "abc"),
        ("messages[-1].content.lower().endswith('/quick')", "s", {}, "b"),
        ("quick", "s", {"chat_template_kwargs": {"quick": True}}, "abc"),
        ("quick", "s", {}, ""),
    ],
)
def test_a_generation_prompt_may_change_with_the_record(condition, system, keys, prompted):
    messages = [{"role": "system", "content": system}, *chat("q", "a", "r /Quick", "b", "t", "c")]
    [text] = shown([{"messages": messages, **keys}], template=switched(condition))
    for answer in "abc":
        opening = "<think></think>{" if answer in prompted else "{<think></think>"
        assert f"<assistant>{opening}{answer}<end>}}" in text
