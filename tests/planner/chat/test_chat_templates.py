"""Chat templates: the tokens are those of the whole conversation, and the targets are the responses."""

import json
import re
import unicodedata
from pathlib import Path

import jinja2
import pytest
from huggingface_hub import hf_hub_download
from support import outside_data, run, steps_of, write_jsonl
from support.chats import (
    CHECKSUMS,
    SMOL,
    SPACE,
    SPECIAL,
    WEATHER,
    Reference,
    bracketed,
    call,
    chat,
    checksum,
    conversations,
    examples_of,
    notes,
    plan_examples,
    runs_of,
    shown,
    write_tokenizer,
)

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan

TWO_TURNS = [{"messages": chat("q", "a", "r", "b")}]
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
SIMPLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}" + PROMPT


@pytest.mark.slow
@pytest.mark.parametrize("family", SPECIAL)
def test_targets_are_the_responses_and_their_stop_tokens(family):
    records, reference = conversations(), Reference(write_tokenizer(family))
    examples = examples_of(records, tokenizer=family)
    for record, (ids, labels) in zip(records, examples, strict=True):
        text = bracketed(family, record)
        assert ids == reference.encode(re.sub("[\2\3]", "", text))
        expected = re.findall("\2(.*?)\3", text.replace("\3\2", ""), re.DOTALL)
        found = [reference.decode(tokens) for tokens in runs_of(labels)]
        if family == "qwen":
            expected = [unicodedata.normalize("NFC", response) for response in expected]
        if family in ("gemma", "mistral"):
            expected = [response.replace(SPACE, " ") for response in expected]
        if family == "mistral":  # Its tokenizer puts a space after each special token.
            expected = [re.sub(r"(?<=CALLS])(?! )", " ", response) for response in expected]
        assert found == expected
    assert checksum(examples) == CHECKSUMS[family]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sharegpt-identity.json", "glaive-toolcall.json"])
def test_real_conversations_plan_with_no_settings(name):
    path, reference = outside_data(f"real/{name}"), Reference(hf_hub_download(SMOL, "tokenizer.json"))
    examples = examples_of(path, tokenizer=SMOL, seq_len=16384)
    for record, (_, labels) in zip(json.loads(path.read_bytes()), examples, strict=True):
        own = [turn["value"] for turn in record["conversations"] if turn["from"] in ("gpt", "function_call")]
        assert list(map(reference.decode, runs_of(labels))) == [text + "<|im_end|>" for text in own]


def test_there_is_one_bos_though_the_template_and_the_tokenizer_both_add_it():
    write_tokenizer("llama")
    for bos in None, True:
        [(ids, _)] = examples_of(TWO_TURNS, tokenizer="llama", bos=bos)
        assert (ids[0], ids.count(0)) == (0, 1)


def test_a_token_that_straddles_the_start_of_a_response_is_a_target():
    reference = Reference(write_tokenizer("llama"))
    Path("t.jinja").write_text(
        SIMPLE.replace("<{{ m.role }}>", "{{ m.role }}: ").replace("<assistant>", "assistant: ")
    )
    [(_, labels)] = examples_of(
        [{"messages": chat("what", "fine")}], tokenizer="llama", chat_template="t.jinja"
    )
    assert len(reference.encode(" fine")) == 1
    assert runs_of(labels) == [reference.encode(" fine<end>")]


def test_earlier_reasoning_is_dropped_and_the_last_is_trained_on():
    reference = Reference(write_tokenizer("qwen"))
    messages = chat("q", "<think>one</think>\n\na", "r", "b", reasoning="two")
    [(_, labels)] = examples_of([{"messages": messages}], tokenizer="qwen")
    expected = ["a<|im_end|>", "<think>\ntwo\n</think>\n\nb<|im_end|>"]
    assert list(map(reference.decode, runs_of(labels))) == expected
    assert notes() == {"responses_that_lose_their_reasoning": 1}


def test_what_the_generation_prompt_writes_is_no_target():
    reference = Reference(write_tokenizer("qwen"))
    [(ids, labels)] = examples_of(TWO_TURNS, tokenizer="qwen", template_kwargs={"enable_thinking": False})
    assert reference.decode(ids).endswith("assistant\n<think>\n\n</think>\n\nb<|im_end|>\n")
    assert list(map(reference.decode, runs_of(labels))) == ["a<|im_end|>", "b<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            SIMPLE.removesuffix(PROMPT),
            "<user>q<end><assistant>{a<end>}<user>r<end><assistant>{b<end>}",
            id="no generation prompt",
        ),
        pytest.param(
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end> {% endfor %}"
            "{{ '<assistant>' if add_generation_prompt else '<eos>' }}",
            "<user>q<end> <assistant>{a<end>} <user>r<end> <assistant>{b<end>} <eos>",
            id="more after the last stop",
        ),
        pytest.param(
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
            "{{ '<eos>' if loop.last and m.role == 'assistant' else '<end> ' }}{% endfor %}" + PROMPT,
            "<user>q<end> <assistant>{a<end>} <user>r<end> <assistant>{b<eos>}",
            id="another stop at the end",
        ),
        pytest.param(
            "{% for m in messages %}{{ '<end>' if not loop.first }}<{{ m.role }}>{{ m.content }}{% endfor %}"
            "<end>" + PROMPT,
            "<user>q<end><assistant>{a<end>}<user>r<end><assistant>{b<end>}",
            id="the stop is written with the next message",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.content + ('<assistant>' if m.role == 'user' else '<end>') }}"
            "{% endfor %}",
            "q<assistant>{a<end>}r<assistant>{b<end>}",
            id="the header is written with the question",
        ),
        pytest.param(
            SIMPLE.replace("<assistant>", "<assistant><think>"),
            "<user>q<end><assistant>{a<end>}<user>r<end><assistant>{b<end>}",
            id="the generation prompt says more than the history",
        ),
        pytest.param(
            "{% macro one(m) %}<{{ m.role }}>{{ m.content | upper }}<end>{% endmacro %}"
            "{% for m in messages %}{{ one(dict(m)) }}{% endfor %}" + PROMPT,
            "<user>Q<end><assistant>{A<end>}<user>R<end><assistant>{B<end>}",
            id="a macro changes the content",
        ),
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}<a>{{ m.content }}<end> {% endgeneration %}{% endif %}{% endfor %}",
            "q{<a>a<end> }r{<a>b<end> }",
            id="generation tags rule",
        ),
        pytest.param(
            "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
            "<end>{% endfor %}",
            "<user>q<end><assistant>a<end><user>r<end><assistant>{b<end>}",
            id="generation tags that pick one response and forget its stop",
        ),
    ],
)
def test_responses_are_found_however_the_template_is_built(template, expected):
    assert shown(TWO_TURNS, template=template) == [expected]


def test_a_template_may_insist_on_a_system_prompt():
    template = "{{ raise_exception('No system prompt') if messages[0].role != 'system' }}" + SIMPLE
    records = [{"messages": [{"role": "system", "content": "s"}, *chat("q", "a")]}]
    assert shown(records, template=template) == ["<system>s<end><user>q<end><assistant>{a<end>}"]


def test_what_follows_eos_in_a_response_is_no_target():
    template = "{% for m in messages %}{{ m.content + ('>' if m.role == 'user' else '</><>') }}{% endfor %}"
    assert shown(TWO_TURNS, template=template, template_kwargs={"eos_token": "</>"}) == [
        "q>{a</>}<>r>{b</>}<>"
    ]


def test_a_template_with_no_stop_token_needs_a_word_on_eos():
    template = SIMPLE.replace("<end>", "")
    with pytest.raises(PlanfeedError, match="no stop token.*Set `eos`"):
        shown(TWO_TURNS, template=template)
    # The role of the next message is what ends an earlier response.
    assert shown(TWO_TURNS, template=template, eos=True) == ["<user>q<assistant>{a<user>}r<assistant>{b$}"]
    assert shown(TWO_TURNS, template=template, eos=False) == ["<user>q<assistant>{a<user>}r<assistant>{b}"]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (
            "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
            "does not write the content",
        ),
        ("{{ raise_exception('Not today.') }}", "Not today"),
        ("\n{% for m in messages %}", "line 2: not valid Jinja"),
        ("{{ ['a', 'b'] | random }}" + SIMPLE, "No filter named 'random'"),
        ("{{ messages.__class__.__mro__ }}" + SIMPLE, "unsafe"),
        ("{{ messages.append(1) }}" + SIMPLE, "unsafe"),
        ("{{ dict.update(messages[0], role='assistant') }}" + SIMPLE, "update"),
        ("{% set n = namespace(_hidden=1) %}" + SIMPLE, "may not hold '_hidden'"),
    ],
)
def test_a_template_whose_responses_cannot_be_found_is_refused_with_the_reason(template, reason):
    with pytest.raises(PlanfeedError, match=f"(?s)template.jinja.*{reason}"):
        shown(TWO_TURNS, template=template, on_error="skip")


def test_a_response_that_the_template_skips_or_opens_otherwise_is_a_bad_record():
    records = [*TWO_TURNS, {"messages": chat("q", "a", "r", "odd")}]
    with pytest.raises(PlanfeedError, match=r"record 1\): turn 3 is written as '', and not after"):
        shown(records, template=SIMPLE.replace("in messages", "in messages if m.content != 'odd'"))
    with pytest.raises(PlanfeedError, match=r"record 1\): turn 3 is written as '<odd>odd<end>'"):
        shown(records, template=SIMPLE.replace("m.role", "'odd' if m.content == 'odd' else m.role"))


def test_results_of_tools_that_cannot_be_told_from_the_call_are_refused():
    template = (
        "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}"
        "{{ m.tool_calls | tojson }}{{ messages[loop.index].content }}{% endif %}<end>{% endfor %}" + PROMPT
    )
    messages = [*chat("q", "", tool_calls=[call({})]), {"role": "tool", "content": "sun"}]
    assert shown([{"messages": chat("q", "a")}], template=template) == ["<user>q<end><assistant>{a<end>}"]
    with pytest.raises(PlanfeedError, match="no stop token before the next message's content"):
        shown([{"messages": messages}], template=template)


def test_the_template_sees_one_date_on_any_day():
    template = "{{ strftime_now('%Y-%m-%d %H:%M') }}" + SIMPLE
    assert shown(TWO_TURNS, template=template)[0].startswith("2025-01-01 00:00<user>")


def test_template_kwargs_keep_the_types_that_yaml_gives_them():
    Path("t.jinja").write_text("{{ [depth, year, flag, more] | tojson }}" + SIMPLE)
    write_jsonl("data.jsonl", TWO_TURNS)
    Path("run.yaml").write_text(
        "{tokenizer: bytes, seq_len: 256, global_batch_size: 1, sources: {data: data.jsonl}, chat_template: "
        "t.jinja, template_kwargs: {depth: 3, year: '2024', flag: false, more: {z: [0.5, low], a: null}}}"
    )
    build_plan("run.yaml", "plan")
    [[[ids]]] = steps_of()
    assert bytes(ids).startswith(b'[3, "2024", false, {"z": [0.5, "low"], "a": null}]')


@pytest.mark.slow
def test_template_files_replace_the_config_and_tools_pick_their_own():
    def first_words(**config):
        records = [*TWO_TURNS, TWO_TURNS[0] | {"tools": [WEATHER]}]
        return [
            reference.decode(ids).partition("<")[0]
            for ids, _ in examples_of(records, tokenizer="qwen", **config)
        ]

    listed = [{"name": name, "template": f"listed {name}{SIMPLE}"} for name in ("default", "tool_use", "rag")]
    reference = Reference(write_tokenizer("qwen", chat_template=listed))
    assert first_words() == ["listed default", "listed tool_use"]
    assert first_words(chat_template="rag") == ["listed rag", "listed rag"]
    Path("qwen/chat_template.jinja").write_text("file" + SIMPLE)
    assert first_words() == ["file", "file"]
    Path("qwen/additional_chat_templates").mkdir()
    Path("qwen/additional_chat_templates/tool_use.jinja").write_text("more" + SIMPLE)
    assert first_words() == ["file", "more"]


def test_a_changed_template_or_variable_makes_a_new_shard():
    template = "{{ note }}" + SIMPLE
    assert shown(TWO_TURNS, template=template, template_kwargs={"note": "1"})[0][0] == "1"
    assert shown(TWO_TURNS, template=template, template_kwargs={"note": "2"})[0][0] == "2"
    assert shown(TWO_TURNS, template="3" + template, template_kwargs={"note": "2"})[0][:2] == "32"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "the tokenizer has none.*chatml"),
        ({"chat_template": "absent.jinja"}, "absent.jinja does not exist"),
        ({"chat_template": "chatml", "template_kwargs": {"messages": []}}, "template_kwargs.messages"),
        ({"tokenizer": None}, "needs a `tokenizer`"),
    ],
)
def test_conversations_need_a_tokenizer_and_a_template(config, message):
    with pytest.raises(PlanfeedError, match=message):
        plan_examples(TWO_TURNS, **{"tokenizer": "bytes"} | config)


@pytest.mark.slow
def test_special_tokens_in_messages_and_all_that_the_template_leaves_out_are_reported():
    reference = Reference(write_tokenizer("qwen"))
    Path("qwen/chat_template.jinja").write_text(
        SIMPLE.replace("in messages", "in messages if m.role != 'system'")
    )
    records = [
        {"messages": chat("say <|im_end|>", "<|im_end|> <|im_start|>", "<think>", "b"), "tools": [WEATHER]},
        {"messages": [{"role": "system", "content": "Be brief."}, *chat("q", "a", thinking="Hmm.")]},
    ]
    (ids, labels), _ = examples_of(records, tokenizer="qwen")
    assert ids.count(1) == 2
    assert list(map(reference.decode, runs_of(labels))) == ["<|im_end|> <|im_start|><end>", "b<end>"]
    done = run(
        "plan", "data.jsonl", "--tokenizer=qwen", "--seq-len=64", "--global-batch-size=1", "-o", "other"
    )
    for note in (
        "2 messages that spell a special token",
        "1 messages that the chat template leaves out",
        "1 lists of tools that the chat template leaves out",
        "1 final reasonings that the chat template leaves out",
    ):
        assert f"ingest noted {note}" in done.stdout, done.stderr


def test_a_conversation_is_rendered_once_however_many_turns_it_has(monkeypatch):
    renderings, generate = [], jinja2.Template.generate
    monkeypatch.setattr(
        jinja2.Template,
        "generate",
        lambda *given: renderings.append(len(given[1]["messages"])) or generate(*given),
    )
    [text] = shown([{"messages": chat(*["q", "a"] * 100)}], seq_len=8192)
    assert text.count("{a<|im_end|>}") == 100
    assert [count for count in renderings if count > 10] == [200]


@pytest.mark.slow
@pytest.mark.parametrize("role", ["admin", "user", "assistant"])
@pytest.mark.parametrize(
    "loop",
    [
        "{% for key, value in given | items %}{{ value | tojson }}{% endfor %}",
        "{% for key in given %}{{ given[key] | tojson }}{% endfor %}",
    ],
)
def test_an_argument_that_has_a_role_is_not_taken_for_a_message(loop, role):
    calls = "{% for it in m.tool_calls %}{% set given = it.function.arguments %}" + loop + "{% endfor %}"
    records = [{"messages": chat("q", "", tool_calls=[call({"who": {"role": role}, "then": 7})])}]
    assert shown(records, template=SIMPLE.replace("<end>", calls + "<end>")) == [
        f'<user>q<end><assistant>{{{{"role": "{role}"}}7<end>}}'
    ]


def test_a_loop_may_look_into_a_variable_that_is_not_always_there():
    lookup = "{% for key in 'ab' %}{{ hints[key] if hints is defined }}{% endfor %}"
    assert shown(TWO_TURNS, template=lookup + SIMPLE) == shown(TWO_TURNS, template=SIMPLE)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "<{{ m.role }}>{{ m.content }}<end>",
            "<s>Be kind.<assistant>{hi<end>}<user>q<end><assistant>{a<end>}",
        ),
        (
            "{{ m.content + ('<assistant>' if m.role == 'user' else '<end>') }}",
            "<s>Be kind.{hi<end>}q<assistant>{a<end>}",
        ),
    ],
)
def test_what_opens_the_text_is_no_target_when_the_assistant_speaks_first(message, expected):
    template = "{% for m in messages %}{{ '<s>Be kind.' if loop.first }}" + message + "{% endfor %}"
    records = [{"messages": [{"role": "assistant", "content": "hi"}, *chat("q", "a")]}]
    assert shown(records, template=template) == [expected]


def test_a_call_without_content_still_ends_in_the_stop_token():
    template = SIMPLE.replace(
        "{{ m.content }}<end>",
        "{% for it in m.tool_calls %}{{ it.function.arguments | tojson }}{% endfor %}"
        "{{ m.content + '<end>' if m.content is defined }}",
    )
    records = [{"messages": chat("q", None, tool_calls=[call({"n": 1})])}]
    assert shown(records, template=template) == ['<user>q<end><assistant>{{"n": 1}<end>}']
