"""The files beside a tokenizer.json give the ids that they give in transformers."""

import pytest
from support import records_of, write_jsonl
from support.spaced import IDS, listed, write_spaced
from transformers import PreTrainedTokenizerFast

NEXT = len(IDS)
TEXT = "a <think> No</think></s> b<end><x> <y> Q"
STRIPS = {str(NEXT): listed({0: "<think>"})["0"] | {"lstrip": True, "rstrip": True}}
# tokenizer_config.json, and special_tokens_map.json.
SETTINGS = {
    "listed": ({"added_tokens_decoder": listed({NEXT: "<think>", NEXT + 1: "</think>"})}, None),
    "listed with a gap": ({"added_tokens_decoder": listed({NEXT + 5: "<think>", NEXT + 2: "<x>"})}, None),
    "listed and in the vocabulary": ({"added_tokens_decoder": listed({IDS["Q"]: "Q"})}, None),
    "listed with flags": ({"added_tokens_decoder": STRIPS}, None),
    "other flags": ({"added_tokens_decoder": listed({2: "</s>"}, special=True)}, None),
    "only named": ({"eos_token": "<end>", "additional_special_tokens": ["<y>", "<x>"]}, None),
    "named by the model": ({"extra_special_tokens": {"image_token": "<x>"}, "pad_token": "<y>"}, None),
    "the map disagrees": ({}, {"eos_token": "<s>"}),
    "the map is new": ({}, {"eos_token": {"content": "<end>", "lstrip": True}}),
    "the map is outdated": ({"added_tokens_decoder": {}}, {"eos_token": "<s>"}),
}


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("case", SETTINGS)
def test_settings_give_the_ids_and_the_eos_of_transformers(case, normalized):
    config, special_tokens_map = SETTINGS[case]
    config = {"eos_token": "</s>"} | config
    folder = write_spaced(config=config, special_tokens_map=special_tokens_map, normalized=normalized)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    source = {"files": write_jsonl("a.jsonl", [{"text": TEXT}]), "special_tokens": True}
    expected = [*theirs.encode(TEXT, add_special_tokens=False), theirs.eos_token_id]
    assert records_of(source, tokenizer=folder) == [expected]
