"""Conversations that are made of plain columns, and the usual names of such columns."""

import csv
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_jsonl
from support.chats import chat, notes, plan_examples, shown, spell

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.tools.cli import run

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}"
ALPACA = [
    {"instruction": "Shout.", "input": "hey", "output": "HEY"},
    {"instruction": "A fruit?", "input": "", "output": "Plum "},
    {"instruction": "More?", "input": None, "output": "Fig", "system": "S", "history": [["Q", "A"]]},
    {"instruction": "Stop.", "output": "Yes", "system": ""},
]
CHATS = [
    "<u>Shout.\n\nhey<e><a>{HEY<e>}",
    "<u>A fruit?<e><a>{Plum <e>}",
    "<s>S<e><u>Q<e><a>{A<e>}<u>More?<e><a>{Fig<e>}",
    "<u>Stop.<e><a>{Yes<e>}",
]
NAMED = {"system": "system", "history": "history", "user": "{instruction}\n\n{input}", "assistant": "output"}


@pytest.mark.parametrize("source", [None, {"messages": NAMED}])
def test_alpacas_columns_make_a_conversation(source):
    assert shown(ALPACA, source, TEMPLATE) == CHATS
    assert notes() == {}


def test_a_table_may_lack_alpacas_optional_columns():
    pq.write_table(pa.table({"Instruction": ["Q"], "Output": ["A"]}), "data.parquet")
    assert shown("data.parquet", None, TEMPLATE) == ["<u>Q<e><a>{A<e>}"]


def test_a_usual_column_comes_before_alpacas():
    assert shown([ALPACA[0] | {"text": "Text"}], None, TEMPLATE) == ["T{ext$}"]


def test_without_a_template_the_error_gives_keys_that_keep_the_input(capsys):
    command = f"plan {write_jsonl('data.jsonl', ALPACA[:1])} --tokenizer bytes --seq-len 19 -o plan"
    words = [*command.split(), "--global-batch-size", "1"]
    assert run(words)
    error = capsys.readouterr().err
    assert "no chat template" in error
    assert run(words + shlex.split(re.search("--set .*", error)[0])) == 0
    assert spell(Loader("plan").batch(0)["input_ids"][0, :17].tolist()) == "Shout.\n\nhey\n\nHEY$"


def test_an_empty_response_is_noted():
    assert shown([{"instruction": "Q", "output": None}], None, TEMPLATE) == ["<u>Q<e><a>{<e>}"]
    assert notes() == {"empty_questions_or_responses_made_from_columns": 1}


def test_a_system_column_adds_to_a_list_that_has_no_system_message():
    plain = {"messages": chat("Q", "A")}
    own = {"messages": [{"role": "system", "content": "Own"}, *plain["messages"]]}
    records = [plain | {"rules": "S"}, plain | {"rules": None}, plain, own | {"rules": "S"}]
    rest = "<u>Q<e><a>{A<e>}"
    assert shown(records, {"system": "rules"}, TEMPLATE) == [f"<s>S<e>{rest}", rest, rest, f"<s>Own<e>{rest}"]
    assert notes() == {"conversations_whose_own_system_message_replaces_the_column": 1}


def test_a_prompt_and_completion_of_messages_train_on_the_completion():
    messages = chat("Q", "A", "R", "B", "S", "C")
    records = [{"prompt": messages[:3], "completion": messages[3:]}]
    rest = "<u>R<e><a>{B<e>}<u>S<e><a>{C<e>}"
    assert shown(records, None, TEMPLATE) == ["<u>Q<e><a>A<e>" + rest]
    assert shown(records, {"target_responses": "all"}, TEMPLATE) == ["<u>Q<e><a>{A<e>}" + rest]


def test_a_chat_template_that_a_prompt_does_not_use_is_noted():
    assert shown([{"prompt": "Q", "response": "A"}], None, TEMPLATE) == ["Q{A$}"]
    assert notes() == {"files_of_plain_text_that_the_chat_template_is_not_applied_to": 1}


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        ({"messages": {"user": "instruction"}}, {}, "needs `assistant`"),
        ({"messages": {"assistant": "output"}}, {}, "`user` is missing"),
        ({"messages": {"user": "{input", "assistant": "output"}}, {}, "`user` is not text with"),
        ({"messages": {"user": "{inputs}", "assistant": "output"}}, {}, "no column 'inputs'"),
        ({"messages": NAMED, "system": "input"}, {}, "`system` and `messages.system` exclude"),
        ({"text": "output", "system": "input"}, {}, "`system` and `text` exclude"),
        (None, {"output": ["A"]}, r"record 0.*'output' is \['A'\], not text"),
        (None, {"history": [["Q"]]}, r"record 0.*'history' holds \['Q'\]"),
    ],
)
def test_bad_keys_and_values_are_named(source, change, message):
    with pytest.raises(PlanfeedError, match=message):
        plan_examples([ALPACA[0] | change], source, tokenizer="bytes", chat_template="chatml")


@pytest.mark.parametrize("cell", ["3.10", "1e5", "NaN", '"Hello"', "null", "True", "[1,2]", '{"a":1}'])
def test_a_cell_of_a_csv_is_trained_as_it_is_written(cell):
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows([["s", "h", "q", "a"], [cell, '[["Q", "A"]]', cell, cell]])
    source = {"messages": {"system": "s", "history": "h", "user": "q", "assistant": "a"}}
    expected = f"<s>{cell}<e><u>Q<e><a>{{A<e>}}<u>{cell}<e><a>{{{cell}<e>}}"
    assert shown("data.csv", source, TEMPLATE) == [expected]
