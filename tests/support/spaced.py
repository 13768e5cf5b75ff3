"""A small tokenizer in SentencePiece's manner, which puts a space before a text."""

import string

from support import write_jsonl

WORDS = ["<unk>", "<s>", "</s>", "▁", "\n", *string.ascii_letters, *string.punctuation, "▁N", "▁No"]
IDS = {word: number for number, word in enumerate(WORDS)}
ENDS_IN_EOS = (
    "{% for m in messages %}{{ m.role + ':\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
)
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_STYLES = {
    "normalizer": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]}
    },
    "metaspace": {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    },
}


def listed(tokens, special=False):
    """Tokens by id, as `added_tokens_decoder` lists them."""
    return {str(number): {"content": text, **_FLAGS, "special": special} for number, text in tokens.items()}


def write_spaced(folder="tok", *, style="normalizer", normalized=False, config=None, special_tokens_map=None):
    flags = _FLAGS | {"normalized": normalized, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": WORDS[number], **flags} for number in range(3)],
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {"type": "BPE", "vocab": IDS, "merges": [["▁", "N"], ["▁N", "o"]], "unk_token": "<unk>"},
    }
    files = {"tokenizer": spec | _STYLES[style], "tokenizer_config": config}
    for name, content in (files | {"special_tokens_map": special_tokens_map}).items():
        if content is not None:
            write_jsonl(f"{folder}/{name}.json", [content])
    return folder


def spell(ids):
    return "".join(WORDS[number] for number in ids).replace("▁", " ")
