"""The files beside a tokenizer.json, and tokenizers that put a space before a text."""

import shutil
from pathlib import Path

import pytest
from support import X, plan, records_of, write_jsonl
from support.chats import chat, examples_of
from support.commands import call
from support.spaced import ENDS_IN_EOS, IDS, listed, spell, write_spaced

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan

THINK = {"added_tokens_decoder": listed({len(IDS): "<think>", len(IDS) + 1: "</think>"}), "eos_token": "</s>"}


def documents(texts, tokenizer):
    return records_of(write_jsonl("a.jsonl", [{"text": text} for text in texts]), tokenizer=tokenizer)


def test_tokens_that_only_the_settings_list_get_their_ids_and_audits_spell_them():
    folder = write_spaced(config=THINK)
    [tokens] = documents(["a<think>"], folder)
    assert tokens == [IDS["▁"], IDS["a"], len(IDS), IDS["</s>"]]

    sources = {"s": "a.jsonl"}
    plan("audited", sources=sources, tokenizer=folder, seq_len=8, global_batch_size=1)
    shutil.rmtree(folder)
    call("bake", "audited", "-o", "baked")
    for name in "audited", "baked":
        assert "a<think></s>" in call("show", name, "--step", 0).out


def test_two_settings_of_one_tokenizer_file_do_not_share_shards():
    plain = documents(["<think>"], write_spaced("plain"))
    assert len(plain[0]) == len("▁<think>") + 1
    assert documents(["<think>"], write_spaced("thinks", config=THINK)) == [[len(IDS), IDS["</s>"]]]


def test_settings_that_change_no_token_leave_the_fingerprint():
    sources = {"s": write_jsonl("a.jsonl", [{"text": "ab"}])}
    folders = write_spaced("plain"), write_spaced("thinks", config=THINK)
    made = [
        plan(f"{each}.plan", sources=sources, tokenizer=each, seq_len=8, global_batch_size=1)
        for each in folders
    ]
    assert made[0]["fingerprint"] == made[1]["fingerprint"]


def test_the_flags_of_the_settings_win_so_the_stop_token_is_one_token():
    config = {"added_tokens_decoder": listed({2: "</s>"}, special=True), "chat_template": ENDS_IN_EOS}
    folder = write_spaced(config=config | {"eos_token": "</s>"}, normalized=True)
    [(_, labels)] = examples_of([{"messages": chat("Hi", "Yes")}], tokenizer=folder)
    assert [label for label in labels if label != X] == [IDS["Y"], IDS["e"], IDS["s"], IDS["</s>"]]


@pytest.mark.parametrize(("config", "eos"), [({}, "<s>"), ({"added_tokens_decoder": {}}, "</s>")])
def test_the_map_of_special_tokens_wins_unless_the_config_lists_the_tokens(config, eos):
    folder = write_spaced(config=config | {"eos_token": "</s>"}, special_tokens_map={"eos_token": "<s>"})
    assert documents(["a"], folder)[0][-1] == IDS[eos]


@pytest.mark.parametrize("listing", [["<think>"], {"x": {"content": "<think>"}}, {"7": "<think>"}])
def test_a_damaged_list_of_tokens_is_refused(listing):
    with pytest.raises(PlanfeedError, match="is not a tokenizer that can be loaded"):
        documents(["a"], write_spaced(config={"added_tokens_decoder": listing}))


PAIRS = [("Q:\n", "Yes"), ("Q:", " No"), ("Q: ", "No"), ("Q: N", "o"), ("Q:", "  No")]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
@pytest.mark.parametrize(("prompt", "response"), PAIRS)
def test_a_response_continues_its_prompt_with_no_added_space(style, prompt, response):
    folder = write_spaced(style=style)
    [(tokens, labels)] = examples_of([{"prompt": prompt, "response": response}], tokenizer=folder)
    assert spell(label for label in labels if label != X) == f"{response}</s>"
    assert tokens[: labels.count(X)] == documents([prompt], folder)[0][:-1]


def test_a_decoder_s_target_starts_a_text_and_keeps_its_space():
    sources = {"s": write_jsonl("a.jsonl", [{"prompt": "Q", "response": "a"}])}
    plan(sources=sources, tokenizer=write_spaced(), layout="encoder_decoder", seq_len=3, global_batch_size=1)
    [batch] = Loader("plan")
    assert spell(batch["labels"][0]) == " a</s>"


@pytest.mark.slow
@pytest.mark.parametrize("locked", [False, True])
def test_a_run_of_the_first_release_keeps_its_tokens(locked):
    shutil.copytree(Path(__file__).parents[2] / "corrected-tokenizer", ".", dirs_exist_ok=True)
    old = build_plan("plan", "same").fingerprint
    assert build_plan("run.yaml", "fresh").fingerprint != old
    if locked:
        build_lock("run.yaml")
    kept = build_plan("run.yaml", "kept", **({"locked": True} if locked else {"keep": ("plan", 1)}))
    assert kept.fingerprint == old
    assert [account.notes["files_that_keep_an_older_shard"] for account in kept.sources.values()] == [1, 1]
