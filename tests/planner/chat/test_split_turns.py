"""`split_turns`, against the rule as it is stated: render the prompt of every response, and compare."""

import re

import pytest
from support import X, write_jsonl
from support.chats import (
    SPECIAL,
    Reference,
    bracketed,
    call,
    chat,
    conversations,
    examples_of,
    notes,
    plan_examples,
    shown,
    template_of,
    write_tokenizer,
)
from support.commands import call as run

from planfeed.formats import PlanfeedError
from planfeed.planner.chat.template import ChatTemplate

SPLIT = {"split_turns": True}
LOST = "responses_that_lose_their_reasoning"
# It writes reasoning only after the last question.
FORGETS = (
    "{% set found = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set found.last = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<{{ m.role[0] }}>"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content and loop.index > found.last }}"
    "{{ m.content }}{% for it in m.tool_calls %}{{ it.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{{ '<a>' if add_generation_prompt }}"
)
REMEMBERS = FORGETS.replace(" and loop.index > found.last", "")
NEVER_THINKS = FORGETS.replace("loop.index > found.last", "false")


def talk(turns, **changes):
    """Questions Q1... and answers A1... with reasoning R1... `A2={...}` changes the keys of that answer."""
    messages = []
    for n in range(1, turns + 1):
        messages += chat(f"Q{n}", f"A{n}", **{"reasoning_content": f"R{n}"} | changes.get(f"A{n}", {}))
    return {"messages": messages}


def by_the_rule(family, record):
    """The record's sequences with their targets in braces, each through its last stop."""
    sequences, so_far = [], None
    for turn, message in enumerate(record["messages"]):
        if message["role"] != "assistant":
            continue
        history = record | {"messages": record["messages"][:turn]}
        prompt = re.sub("[\2\3]", "", bracketed(family, history, add_generation_prompt=True))
        own = bracketed(family, record | {"messages": record["messages"][: turn + 1]})
        response = own.rpartition("\2")[2].partition("\3")[0]
        if so_far and prompt.startswith(so_far):
            sequences[-1] += f"{prompt[len(so_far) :]}{{{response}}}"
        else:
            sequences.append(f"{prompt}{{{response}}}")
        so_far = prompt + response
    return sequences


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "mistral", "llama"])
def test_sequences_are_those_of_the_rule(family):
    records = [each for each in conversations(40) if each["messages"][-1]["role"] == "assistant"]
    bos, eos = SPECIAL[family].split()[:2]
    source = SPLIT | {"template_kwargs": {"bos_token": bos, "eos_token": eos}}
    expected = [sequence for record in records for sequence in by_the_rule(family, record)]
    found = shown(records, source, template_of(family), seq_len=16_384)
    assert [text.rstrip() for text in found] == expected


def test_each_reasoning_is_a_target_once_in_its_context_at_inference():
    assert shown([talk(3), talk(1)], SPLIT, FORGETS) == [
        "<u>Q1<end><a>{(R1)A1<end>}",
        "<u>Q1<end><a>A1<end><u>Q2<end><a>{(R2)A2<end>}",
        "<u>Q1<end><a>A1<end><u>Q2<end><a>A2<end><u>Q3<end><a>{(R3)A3<end>}",
        "<u>Q1<end><a>{(R1)A1<end>}",
    ]
    assert notes() == {}


def test_responses_share_a_sequence_until_the_past_is_rewritten():
    record = talk(3, A1={"reasoning_content": None})
    step = chat("", "", reasoning_content="T", tool_calls=[call({})])[1], {"role": "tool", "content": "sun"}
    record["messages"][3:3] = step
    assert shown([record], SPLIT, FORGETS) == [
        "<u>Q1<end><a>{A1<end>}<u>Q2<end><a>{(T){}<end>}<t>sun<end><a>{(R2)A2<end>}",
        "<u>Q1<end><a>A1<end><u>Q2<end><a>{}<end><t>sun<end><a>A2<end><u>Q3<end><a>{(R3)A3<end>}",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("place", [1, 2, 5, 8, 11])
def test_one_rewritten_message_is_found_wherever_it_is(place):
    template = FORGETS.replace(
        "{{ m.content }}", "{{ m.content if loop.last else m.content.replace('long', '') }}"
    )
    record = {"messages": chat(*("long" if n == 2 * place else "short" for n in range(1, 25)))}
    first, second = shown([record], SPLIT, template)
    assert (first.count("{"), second.count("{")) == (place, 12 - place)
    assert first.endswith("{long<end>}")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_conversation_that_needs_no_split_has_the_tokens_that_it_has_without_the_key(family):
    records = [each for each in conversations(30) if "tools" not in each]
    tokenizer = write_tokenizer(family)
    assert examples_of(records, SPLIT, tokenizer=tokenizer) == examples_of(records, tokenizer=tokenizer)


def test_untrained_responses_are_only_context():
    assert shown([talk(3, A1={"weight": 0}, A3={"weight": 0})], SPLIT, FORGETS) == [
        "<u>Q1<end><a>A1<end><u>Q2<end><a>{(R2)A2<end>}"
    ]
    thanked = {"messages": talk(2)["messages"] + chat("thanks")}
    assert shown([thanked], SPLIT | {"target_responses": "last"}, FORGETS) == [
        "<u>Q1<end><a>A1<end><u>Q2<end><a>{(R2)A2<end>}"
    ]


def test_each_sequence_gets_bos_and_eos():
    tokenizer = write_tokenizer("qwen")
    sequences = examples_of([talk(2)], SPLIT | {"bos": 5, "eos": 6}, tokenizer=tokenizer)
    assert [(ids[0], ids[-1], labels[0], labels[-1]) for ids, labels in sequences] == [(5, 6, X, 6)] * 2
    targets = [Reference(tokenizer).decode([it for it in labels[:-1] if it != X]) for _, labels in sequences]
    assert targets == [f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2)]


def test_a_record_with_a_bad_turn_is_skipped_whole():
    refuses = "{{ raise_exception('no') if messages[-1].content == 'bad' }}" + FORGETS
    found = shown([talk(3, A2={"content": "bad"}), talk(2)], SPLIT | {"on_error": "skip"}, refuses)
    assert found == shown([talk(2)], SPLIT, FORGETS)


def test_without_the_key_lost_reasoning_is_counted_and_the_key_is_named():
    thanked = {"messages": talk(1)["messages"] + chat("thanks")}
    shown([talk(4, A1={"weight": 0}, A2={"reasoning_content": " "}), talk(3), thanked], None, FORGETS)
    assert notes() == {LOST: 4}
    assert re.search(r"4 responses that lose their reasoning\..*`split_turns: true`", run("info", "plan").out)


def test_reasoning_in_think_tags_is_counted_too():
    plan_examples(
        [{"messages": chat("q", "<think>why</think>a", "r", "b")}], tokenizer=write_tokenizer("qwen")
    )
    assert notes() == {LOST: 1}


@pytest.mark.parametrize(("source", "template"), [(None, REMEMBERS), ({"target_responses": "last"}, FORGETS)])
def test_nothing_is_counted_if_no_target_loses_its_reasoning(source, template):
    shown([talk(3)], source, template)
    assert notes() == {}


@pytest.mark.parametrize("source", [None, SPLIT])
def test_the_key_is_not_advised_for_a_template_that_never_writes_reasoning(source):
    assert len(shown([talk(3)], source, NEVER_THINKS)) == 1
    assert notes() == {
        "earlier_reasonings_that_the_chat_template_leaves_out": 2,
        "final_reasonings_that_the_chat_template_leaves_out": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "template"), [(None, FORGETS), (SPLIT, FORGETS), (SPLIT, REMEMBERS), (SPLIT, NEVER_THINKS)]
)
def test_the_text_that_is_rendered_is_in_step_with_the_text_that_is_kept(source, template, monkeypatch):
    rendered, apply = [], ChatTemplate.apply
    monkeypatch.setattr(ChatTemplate, "apply", lambda *given: rendered.append(apply(*given)) or rendered[-1])
    kept = shown([talk(60)], source, template)
    assert sum(len(each.text) for each in rendered) < 1.2 * sum(map(len, kept))


@pytest.mark.parametrize(
    ("record", "settings", "named"),
    [
        ({"text": "a"}, {}, "holds no conversations"),
        ({"input_ids": [1]}, {}, "holds no conversations"),
        ({"prompt": "q", "response": "a"}, {}, "holds no conversations"),
        (talk(2), {"target_prompts": "all"}, "target_prompts"),
        (talk(2), {"layout": "encoder_decoder"}, "encoder_decoder"),
        (talk(2), {"layout": "preference"}, "preference"),
        ({"n": 1}, {"fields": [{"name": "n", "dtype": "i32"}]}, "fields"),
    ],
)
def test_it_is_refused_by_name_where_it_makes_no_sense(record, settings, named):
    with pytest.raises(PlanfeedError, match="split_turns") as refusal:
        shown(write_jsonl("a.jsonl", [record]), **SPLIT, **settings)
    assert named in str(refusal.value)


def test_a_response_follows_its_prompt_even_if_no_finished_conversation_has_that_prompt():
    keeps_latest = FORGETS.replace("m.role == 'user'", "m.role == 'assistant'").replace(
        " > found", " == found"
    )
    assert shown([talk(3)], SPLIT, keeps_latest) == [
        "<u>Q1<end><a>{(R1)A1<end>}<u>Q2<end><a>{(R2)A2<end>}",
        "<u>Q1<end><a>A1<end><u>Q2<end><a>(R2)A2<end><u>Q3<end><a>{(R3)A3<end>}",
    ]
    assert notes() == {}


def test_a_generation_prompt_that_a_response_cannot_follow_is_noted():
    opens_reasoning = FORGETS.replace("'<a>' if", "'<a>(' if")
    records = [talk(1), talk(1, A1={"reasoning_content": None})]
    assert shown(records, SPLIT, opens_reasoning) == ["<u>Q1<end><a>({R1)A1<end>}", "<u>Q1<end><a>{A1<end>}"]
    assert notes() == {"conversations_with_a_response_that_does_not_follow_the_generation_prompt": 1}


def test_a_records_tokens_are_those_of_all_its_sequences():
    texts = shown([talk(3)], SPLIT, FORGETS)
    account = plan_examples([talk(3)], SPLIT, tokenizer="bytes", chat_template="template.jinja")["sources"][
        "data"
    ]
    assert (account["records"], account["tokens_in"]) == (1, sum(len(text) - len("{}") for text in texts))
