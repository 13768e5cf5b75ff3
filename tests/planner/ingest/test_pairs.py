"""Preference pairs at ingest: their forms, their targets, and what is noted or refused."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import notes, plan_examples, write_tokenizer
from support.pair_files import shown_pairs

from planfeed.formats import PlanfeedError

TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e> {% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
SYSTEM, QUESTION, GOOD, BAD = (
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "Q"), ("assistant", "Good"), ("assistant", "Bad")]
)
TEXT = {"prompt": "Q", "chosen": " Good", "rejected": " Bad"}
CHAT = {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}
ANSWERS = {"chosen": "Good", "rejected": "Bad"}
WHOLE = {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}


def after(prompt):
    return [f"{prompt}<a>|Good<e> ", f"{prompt}<a>|Bad<e> "]


@pytest.mark.parametrize(
    ("record", "source", "expected"),
    [
        (TEXT, None, ["Q| Good$", "Q| Bad$"]),
        ({"chosen": "2 and 2 is 4", "rejected": "2 and 2 is 5"}, None, ["2 and 2 is| 4$", "2 and 2 is| 5$"]),
        ({"prompt": "Q", "chosen": " It is 4", "rejected": " It is 5"}, None, ["Q| It is 4$", "Q| It is 5$"]),
        ({"prompt": "Q", "a": "x", "b": "y"}, {"chosen": "a", "rejected": "b"}, ["Q|x$", "Q|y$"]),
        (
            {"q": "Q", **ANSWERS},
            {"prompt": "{q}:", "chosen": " {chosen}", "rejected": " {rejected}"},
            ["Q:| Good$", "Q:| Bad$"],
        ),
    ],
)
def test_pairs_of_text_need_no_template(record, source, expected):
    assert shown_pairs([record], source) == expected
    assert notes() == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "source", "prompt"),
    [
        (CHAT, None, "<u>Q<e> "),
        (WHOLE, None, "<u>Q<e> "),
        (WHOLE | {"prompt": ""}, None, "<u>Q<e> "),
        (CHAT | {"prompt": "Q"}, None, "<u>Q<e> "),
        ({"messages": [QUESTION], **ANSWERS}, None, "<u>Q<e> "),
        ({"prompt": "Q", **ANSWERS}, {"messages": {"user": "prompt"}}, "<u>Q<e> "),
        (CHAT | {"prompt": [QUESTION, BAD, QUESTION]}, None, "<u>Q<e> <a>Bad<e> <u>Q<e> "),
        (CHAT | {"chat_template_kwargs": {"mood": "!"}}, None, "!<u>Q<e> "),
        (CHAT | {"tools": '[{"type": "function", "function": {"name": "f"}}]'}, None, "[f]<u>Q<e> "),
        ({"instruction": "Q", "input": "I", **ANSWERS}, None, "<u>Q\n\nI<e> "),
        ({"instruction": "Q", "history": [["H", "A"]], **ANSWERS}, None, "<u>H<e> <a>A<e> <u>Q<e> "),
        ({"system": "S", "question": "Q", **ANSWERS}, None, "<s>S<e> <u>Q<e> "),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "Good"},
                "rejected": {"from": "gpt", "value": "Bad"},
                "system": "S",
                "tools": '[{"name": "f"}]',
            },
            None,
            "[f]<s>S<e> <u>Q<e> ",
        ),
    ],
)
def test_forms_of_conversations(record, source, prompt):
    assert shown_pairs([record], source, TEMPLATE) == after(prompt)
    assert notes() == {}


@pytest.mark.slow
@pytest.mark.parametrize("record", [CHAT, WHOLE, CHAT | {"chosen": GOOD, "rejected": BAD}])
def test_parquet_and_csv_give_the_same_pairs(record):
    pq.write_table(pa.Table.from_pylist([record]), "pairs.parquet")
    with open("pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(record), map(json.dumps, record.values())])
    for name in "pairs.parquet", "pairs.csv":
        assert shown_pairs(name, None, TEMPLATE) == after("<u>Q<e> ")


@pytest.mark.parametrize("column", [{"prompt": "Q"}, {"prompt": [QUESTION]}, {"messages": WHOLE["chosen"]}])
def test_whole_conversations_beside_a_prompt_have_it_once(column):
    assert shown_pairs([WHOLE | column], None, TEMPLATE) == after("<u>Q<e> ")
    assert notes() == {"pairs_whose_prompt_is_taken_from_their_sides": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "template", "note"),
    [
        (TEXT | {"rejected": " Good"}, None, "pairs_whose_sides_are_identical"),
        (WHOLE | {"rejected": WHOLE["chosen"]}, TEMPLATE, "pairs_whose_sides_are_identical"),
        (TEXT | {"rejected": ""}, None, "pairs_with_an_empty_answer"),
        (CHAT | {"rejected": [BAD | {"content": ""}]}, TEMPLATE, "pairs_with_an_empty_answer"),
        ({"query": "Q", **ANSWERS}, None, "pairs_with_no_prompt"),
        (TEXT | {"chosen": "Q x", "rejected": "Q y"}, None, "pairs_whose_answers_repeat_the_prompt"),
        (CHAT | {"prompt": [QUESTION, GOOD]}, TEMPLATE, "pairs_whose_prompt_ends_in_a_response"),
        (WHOLE | {"prompt": [SYSTEM]}, TEMPLATE, "pairs_with_a_user_or_tool_message_in_an_answer"),
        (CHAT, TEMPLATE.replace("<a>", "<a>?"), "pairs_whose_prompt_ends_in_other_tokens_than_at_inference"),
        (TEXT, TEMPLATE, "files_of_plain_text_that_the_chat_template_is_not_applied_to"),
    ],
)
def test_traps_are_noted(record, template, note):
    shown_pairs([record], None, template)
    assert notes()[note] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("good", "change", "reason"),
    [
        (TEXT, {"rejected": None}, "in the rejected side, 'rejected' is null, not text"),
        (TEXT, {"chosen": [GOOD]}, "in the chosen side, .*not text, as most"),
        (TEXT, {"prompt": 3}, "in the prompt, 'prompt' is 3"),
        (CHAT, {"rejected": []}, "in the rejected side, no message of the assistant"),
        (CHAT, {"chosen": [QUESTION]}, "in the chosen side, no message of the assistant"),
        (CHAT, {"chosen": [GOOD | {"role": "bot"}]}, "in the chosen side, turn 1 has the unknown role"),
        (CHAT, {"rejected": [BAD | {"weight": 0}]}, "in the rejected side, a response is marked"),
        (CHAT, {"prompt": [{"role": "user"}]}, "in the prompt, turn 0 has no content"),
        (WHOLE, {"rejected": [BAD]}, "it has no prompt"),
    ],
)
def test_a_malformed_pair_names_its_file_record_and_side(good, change, reason):
    records = [good, good | change, good]
    with pytest.raises(PlanfeedError, match=rf"data.jsonl, line 2 \(record 1\): {reason}"):
        shown_pairs(records, None, TEMPLATE)
    assert shown_pairs(records, {"on_error": "skip"}, TEMPLATE) == shown_pairs([good] * 2, None, TEMPLATE)


@pytest.mark.parametrize(
    ("record", "source", "config", "message"),
    [
        (TEXT, None, {"layout": "decoder_only"}, "For preference pairs, set `layout: preference`"),
        (TEXT, {"chosen": "a", "rejected": "b"}, {"layout": "decoder_only"}, "Set `layout: preference`"),
        (TEXT, {"chosen": "chosen"}, {}, "`chosen` and `rejected` go together"),
        (TEXT, {"chosen": "chosen", "rejected": "chosen"}, {}, "are both 'chosen'"),
        (TEXT, {"chosen": "chosen", "rejected": "reject"}, {}, "no column 'reject' for `rejected`"),
        (TEXT, {"text": "chosen"}, {}, "`text` does not apply"),
        (TEXT, None, {"target_prompts": "all"}, "`target_prompts` does not apply"),
        (TEXT, None, {"tokenizer": None}, "needs a `tokenizer`"),
        ({"text": "T"}, None, {}, "no usual columns for `layout: preference`.*columns are: text"),
        (CHAT, None, {}, "conversations need one"),
    ],
)
def test_settings_that_make_no_pairs_are_refused(record, source, config, message):
    with pytest.raises(PlanfeedError, match=message):
        plan_examples([record], source, **{"layout": "preference", "tokenizer": "bytes"} | config)


@pytest.mark.parametrize(("question", "count"), [("Q", 0), ("Q<|im_end|>", 1)])
def test_a_special_token_is_noted_in_a_record_and_not_in_a_pattern(question, count):
    write_tokenizer("qwen", "tok")
    source = {"prompt": "<|im_start|>{q}", "chosen": "chosen", "rejected": "rejected"}
    plan_examples([{"q": question, **ANSWERS}], source, layout="preference", tokenizer="tok")
    assert notes().get("messages_that_spell_a_special_token", 0) == count
