"""What other trainers' files say beside the messages: loss flags, a template's variables, and functions."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import WEATHER, chat, notes, shown

from planfeed.formats import PlanfeedError

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
SWITCHED = (
    "{% for m in messages %}<{{ m.role }}>{{ '<think></think>' if m.role == 'assistant' }}"
    "{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think></think>' if think is false }}{% endif %}"
)
THINKS = "<user>q<end><assistant>{<think></think>a<end>}"
ANSWERS = "<user>q<end><assistant><think></think>{a<end>}"
LISTS_TOOLS = "{% for tool in tools or [] %}[{{ tool.type }} {{ tool.function.name }}]{% endfor %}" + PLAIN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss_weight", 0.0, 1.0),
        ("loss", False, True),
        ("train", False, True),
        ("training", 0, 1),
        ("masked", True, False),
    ],
)
def test_other_trainers_flags_act_as_weight(key, off, on):
    messages = [each | {key: flag} for each, flag in zip(chat(*"qarb"), [off, off, off, on], strict=True)]
    expected = "<user>q<end><assistant>a<end><user>r<end><assistant>{b<end>}"
    assert shown([{"messages": messages}], None, PLAIN) == [expected]
    assert notes() == {}


def test_flags_that_cannot_be_heeded_are_counted():
    on_a_prompt, overruled = chat("q", loss=True), chat("r", "b", loss=False, weight=1)
    records = [{"messages": [*on_a_prompt, chat("q", "a", loss_weight=0.5)[1], *overruled]}]
    assert shown(records, None, PLAIN) == ["<user>q<end><assistant>{a<end>}<user>r<end><assistant>{b<end>}"]
    assert notes() == {"messages_whose_loss_flag_is_ignored": 3}


def stored(records, form):
    if form == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), "data.parquet")
    elif form == "csv":
        with open("data.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, sorted({key for record in records for key in record}))
            writer.writeheader()
            writer.writerows({key: json.dumps(value) for key, value in each.items()} for each in records)
    return records if form == "jsonl" else f"data.{form}"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_a_records_variables_reach_the_template_and_override_the_configs(form):
    own = [{}, *({"chat_template_kwargs": it} for it in ({"think": False}, {"think": True}, {"other": 1}))]
    data = stored([{"messages": chat("q", "a")} | each for each in own], form)
    assert shown(data, None, SWITCHED) == [THINKS, ANSWERS, THINKS, THINKS]
    assert shown(data, {"template_kwargs": {"think": False}}, SWITCHED) == [ANSWERS, ANSWERS, THINKS, ANSWERS]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ([1], r"is \[1\], not a mapping"),
        ({"messages": []}, "has 'messages', which planfeed sets"),
        ({"fail": True}, "the chat template says: no"),
    ],
)
def test_bad_variables_make_a_bad_record(variables, problem):
    records = [{"messages": chat("q", "a"), "chat_template_kwargs": variables}]
    with pytest.raises(PlanfeedError, match=f"data.jsonl.*`chat_template_kwargs`.*{problem}"):
        shown(records, None, "{{ raise_exception('no') if fail }}" + PLAIN)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_functions_are_the_tools(form):
    records = [{"messages": chat("q", "a"), "functions": [WEATHER["function"]]}, {"messages": chat("q", "a")}]
    plain = "<user>q<end><assistant>{a<end>}"
    assert shown(stored(records, form), None, LISTS_TOOLS) == ["[function weather]" + plain, plain]


def test_tools_come_before_functions():
    records = [{"messages": chat("q", "a"), "tools": [WEATHER], "functions": [{"name": "old"}]}]
    assert shown(records, None, LISTS_TOOLS) == ["[function weather]<user>q<end><assistant>{a<end>}"]


@pytest.mark.parametrize("key", ["value", "content"])
def test_a_text_part_may_have_its_text_under_another_key(key):
    records = [{"messages": chat(*([{"type": "text", "text": None, key: text}] for text in "qa"))}]
    assert shown(records, None, PLAIN) == ["<user>q<end><assistant>{a<end>}"]
    with pytest.raises(PlanfeedError, match="turn 1 has the part .* with no text under `text`"):
        shown([{"messages": chat("q", [{"type": "text", key: 1}])}], None, PLAIN)
