"""The forms in which conversations are stored, and what is wrong with those that are refused."""

import csv
import json

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from support import write_jsonl
from support.chats import WEATHER, call, chat, notes, plan_examples, shown, template_of

from planfeed.formats import PlanfeedError

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.tool_call_id }}{{ m.content }}"
    "{% for it in m.tool_calls %}{{ it.id + it.function.name }}ARGUMENTS{% endfor %}<end>{% endfor %}"
)
OBJECTS = CALLS.replace("ARGUMENTS", "{{ it.function.arguments | tojson }}")
STRINGS = CALLS.replace("ARGUMENTS", "{{ '' + it.function.arguments }}")
ASKED = "<user>q<end><assistant>"


def said(role, value):
    return {"from": role, "value": value}


def test_openai_and_sharegpt_forms_are_one_conversation():
    system = [{"role": "system", "content": "s", "name": None}]
    openai = {"messages": [*system, *chat("q", "a", tool_calls=[])], "id": 7}
    sharegpt = {"conversations": [said("system", "s"), said("Human", "q"), said("GPT ", "a")]}
    expected = [
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{a<|im_end|>}\n"
    ]
    assert shown([openai]) == shown([sharegpt]) == expected


def test_roles_map_other_names_and_allow_new_ones():
    turns = [said("human", "q"), said("world", "w"), said("bot", "a"), said("gpt", "b")]
    roles = {"bot": "assistant", "world": "environment"}
    expected = "<user>q<end><environment>w<end><assistant>{a<end>}<assistant>{b<end>}"
    assert shown([{"log": turns}], {"messages": "log", "roles": roles}, PLAIN) == [expected]


def test_columns_of_messages_are_joined():
    record = {"prompt": chat("q", "a", "r"), "completion": [{"role": "assistant", "content": "b"}]}
    with pytest.raises(PlanfeedError, match=r"'prompt' holds messages. `messages: \[COLUMN, COLUMN\]`"):
        shown([record], {"prompt": "prompt", "response": "completion"}, PLAIN)
    source = {"messages": ["prompt", "completion"], "target_responses": "last"}
    assert shown([record], source, PLAIN) == [ASKED + "a<end><user>r<end><assistant>{b<end>}"]


@pytest.mark.parametrize("source", [{"messages": ["prompt", "completion"]}, None])
def test_a_joined_column_may_hold_a_lone_message(source):
    question, answer = chat("q", "a")
    records = [{"prompt": [question], "completion": answer}, {"prompt": question, "completion": [answer]}]
    assert shown(records, source, PLAIN) == [ASKED + "{a<end>}"] * 2


def test_content_reaches_the_template_in_a_form_that_it_takes():
    records = [{"messages": chat("q", [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}])}]
    assert shown(records, None, PLAIN) == [ASKED + "{a b<end>}"]
    only_parts = PLAIN.replace(
        "{{ m.content }}", "{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
    )
    assert shown(records, None, only_parts) == [ASKED + "{ab<end>}"]


@pytest.mark.slow
@pytest.mark.parametrize("template", [OBJECTS, STRINGS])
@pytest.mark.parametrize("arguments", [{"city": "K\xf6ln"}, '{"city": "K\xf6ln"}'])
def test_arguments_are_written_as_json_once(template, arguments):
    records = [{"messages": chat("q", None, tool_calls=[call(arguments)])}]
    assert shown(records, None, template) == [ASKED + '{call00000weather{"city": "K\xf6ln"}<end>}']


def test_sharegpt_calls_are_tool_calls_or_else_stay_text():
    text = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    turns = [said("human", "q"), said("function_call", text), said("observation", "sun"), said("gpt", "a")]
    records = [{"conversations": turns, "tools": '[{"name": "weather"}]'}]
    assert shown(records, None, OBJECTS) == [
        '[{"type": "function", "function": {"name": "weather"}}]<user>q<end><assistant>'
        '{c00001000weather{"city": "Oslo"}<end>}<tool>c00001000sun<end><assistant>{a<end>}'
    ]
    assert shown(records, None, PLAIN) == [f"{ASKED}{{{text}<end>}}<tool>sun<end><assistant>{{a<end>}}"]


def test_tools_come_from_a_column_that_some_records_lack():
    records = [{"messages": chat("q", "a")}, {"messages": chat("q", "a"), "functions": [{"name": "f"}]}]
    expected = [ASKED + "{a<end>}", '[{"name": "f"}]' + ASKED + "{a<end>}"]
    assert shown(records, {"tools": "functions"}, OBJECTS) == expected
    with pytest.raises(PlanfeedError, match="no column 'function' for `tools`. Did you mean 'functions'"):
        shown(records, {"tools": "function"}, OBJECTS)


@pytest.mark.slow
def test_tools_that_first_come_late_in_a_file_are_not_missed():
    records = [{"messages": chat("q", "a")}] * 1500 + [{"messages": chat("q", "a"), "tools": [{"name": "f"}]}]
    assert shown(records, None, OBJECTS, seq_len=64)[-1] == '[{"name": "f"}]' + ASKED + "{a<end>}"
    pq.write_table(pa.Table.from_pylist(records[:1]), "none.parquet")
    assert shown("none.parquet", None, OBJECTS) == [ASKED + "{a<end>}"]


def test_a_response_of_weight_0_is_no_target():
    records = [{"messages": [*chat("q", "a", weight=0), *chat("r", "b", weight=1)]}]
    assert shown(records, None, PLAIN) == [ASKED + "a<end><user>r<end><assistant>{b<end>}"]


def test_no_earlier_response_stands_in_for_a_last_one_of_weight_0():
    records = [{"messages": chat("q", "a", "r", "b", weight=weight)} for weight in (0, 1)]
    assert shown(records, {"target_responses": "last"}, PLAIN) == [
        ASKED + "a<end><user>r<end><assistant>{b<end>}"
    ]


def test_each_message_may_be_stored_as_json():
    assert shown([{"messages": list(map(json.dumps, chat("q", "a")))}], None, PLAIN) == [ASKED + "{a<end>}"]


def test_arrow_s_json_type_is_read_as_the_values_that_it_holds():
    contents = pa.array(map(json.dumps, ["q", [{"type": "text", "text": "a"}]]), pa.json_())
    messages = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], messages)}), "chat.parquet")
    assert shown("chat.parquet", None, PLAIN) == [ASKED + "{a<end>}"]
    pq.write_table(pa.table({"prompt": contents[:1], "response": ["a"]}), "pair.parquet")
    assert shown("pair.parquet") == ["q{a$}"]


@pytest.mark.slow
def test_parquet_and_csv_give_the_conversations_that_json_does():
    messages = [*chat("q", "", tool_calls=[call({"city": "Oslo"}), call({"day": 2})]), *chat("r", "b")]
    records = [{"messages": messages, "tools": [WEATHER]}, {"messages": chat("q", "a"), "tools": None}]
    table = pyarrow.json.read_json(write_jsonl("data.jsonl", records))  # An older `from_pylist` sorts keys.
    pq.write_table(table, "data.parquet")
    with open("data.csv", "w", newline="") as file:
        rows = [[json.dumps(value) if value else "" for value in record.values()] for record in records]
        csv.writer(file).writerows([["messages", "tools"], *rows])
    template = template_of("llama")
    expected = shown(records, None, template)
    assert '{"day": 2}' in expected[0]
    assert shown("data.parquet", None, template) == shown("data.csv", None, template) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        ("hello", "is 'hello', not a message"),
        ({"speaker": "user", "text": "q"}, r"has neither `role` nor `from`, but only \['speaker', 'text'\]"),
        ({"role": "asistant", "content": "a"}, "has the unknown role 'asistant'. Did you mean 'assistant'"),
        ({"role": ["user"], "content": "a"}, "has the unknown role"),
        ({"role": "assistant", "content": None}, "has no content"),
        ({"role": "user", "content": 7}, "has the content 7"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}, "has the part.*only text"),
        ({"role": "user", "content": "q", "tool_calls": [call({})]}, "has tool calls and the role 'user'"),
        ({"role": "assistant", "tool_calls": [{"id": 1}]}, "has the tool calls.*`name`"),
        ({"role": "assistant", "tool_calls": [call("{oops")]}, "has tool arguments that are not JSON"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "has the weight 0.5"),
        (
            {"role": "assistant", "content": "a", "tool_responses": [{"response": "sun"}]},
            "holds results of tools",
        ),
        (said("function_call", "weather()"), "has the call 'weather"),
        ({"role": "user", "content": "\ud800"}, "is not valid Unicode"),
    ],
)
def test_a_malformed_conversation_names_its_file_record_and_turn(turn, problem):
    records = [{"messages": chat("q", "a")}, {"messages": [*chat("q", "a"), turn]}]
    with pytest.raises(PlanfeedError, match=rf"data.jsonl, line 2 \(record 1\): turn 2 {problem}"):
        shown(records, None, OBJECTS)
    assert shown(records, None, OBJECTS, on_error="skip") == [ASKED + "{a<end>}"]
    assert notes() == {"bad_records": 1}


def test_what_a_template_refuses_is_traced_to_its_turn():
    records = [{"messages": [*chat("q", "a", "r"), *chat("again", "b", "s", "c")]}]
    with pytest.raises(
        PlanfeedError, match=r"record 0\): at turn 3, the chat template says: Roles must alter"
    ):
        shown(records, None, template_of("mistral"), template_kwargs={"eos_token": "</s>"})


def test_tool_calls_are_never_dropped_by_a_template():
    with pytest.raises(PlanfeedError, match="turn 1 has tool calls, which the chat template does not write"):
        shown([{"messages": chat("q", "", tool_calls=[call({})])}])
    only_first = OBJECTS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    with pytest.raises(PlanfeedError, match="turn 1 has several tool calls"):
        shown([{"messages": chat("q", "", tool_calls=[call({}), call({})])}], None, only_first)


def test_conversations_without_a_response_are_dropped_and_counted():
    records = [{"messages": chat("q")}, {"messages": []}, {"messages": chat("q", "a")}]
    account = plan_examples(records, tokenizer="bytes", chat_template="chatml")["sources"]["data"]
    assert account["dropped_records"] == {"empty": 1, "no_targets": 1}
    with pytest.raises(PlanfeedError, match="no_targets"):
        shown(records[:1])


def test_roles_are_mapped_in_any_case_and_a_typing_error_is_no_new_role():
    record = {"messages": [said("human", "q"), said("bot", "a")]}
    assert shown([record], {"roles": {"Bot": "Assistant"}}, PLAIN) == [ASKED + "{a<end>}"]
    with pytest.raises(PlanfeedError, match="Did you mean 'assistant'"):
        shown([record], {"roles": {"bot": "asistant"}}, PLAIN)


@pytest.mark.slow
def test_tools_that_are_not_read_are_pointed_out_and_may_first_come_late():
    records = [{"messages": chat("q", "a"), "tools": [WEATHER]}]
    shown(records, {"messages": "messages"}, OBJECTS)
    assert notes() == {"files_whose_column_tools_is_ignored": 1}
    late = shown(
        [{"messages": chat("q", "a")}] * 1100 + records, {"messages": "messages", "tools": "tools"}, OBJECTS
    )
    assert [text.startswith("<user>") for text in late] == [True] * 1100 + [False]


def test_a_response_that_must_not_be_trained_is_never_trained_in_another_way():
    with pytest.raises(PlanfeedError, match="`weight: 0`, and `target_prompts`"):
        shown([{"messages": chat("q", "a", weight=0)}], {"target_prompts": "all"}, PLAIN)
    tagged = PLAIN.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}",
    )
    with pytest.raises(PlanfeedError, match="a response is empty"):
        shown([{"messages": chat("q", "first", "r", "")}], {"target_responses": "last"}, tagged)
