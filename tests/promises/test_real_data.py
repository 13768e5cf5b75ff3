"""Real text through a real tokenizer, compared with what the library gives on its own."""

import json

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import outside_data, plan, steps_of

GPT2, EOS = "openai-community/gpt2", 50256


def reference_ids(name, texts):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [encoder.encode(text).ids for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_every_document_comes_back_exactly_on_any_number_of_ranks(packing):
    path = outside_data("real/c4-sample.jsonl")
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    expected = [[*ids, EOS] for ids in reference_ids(GPT2, texts)]
    shape = {"seq_len": 512, "global_batch_size": 8, "packing": packing, "drop_last": False}
    plan(sources={"c4": str(path)}, tokenizer=GPT2, **shape)

    for ranks in (1, 2, 4):
        shares = [steps_of(data_rank=rank, data_parallel_size=ranks) for rank in range(ranks)]
        pieces = [
            piece for step in zip(*shares, strict=True) for share in step for row in share for piece in row
        ]
        documents = [[] for _ in texts]
        for (_, record, start, _), piece in sorted(
            zip(np.load("plan/samples.npy").tolist(), pieces, strict=True)
        ):
            assert len(documents[record]) == start
            documents[record] += piece
        assert documents == expected
