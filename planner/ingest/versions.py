"""The versions of the code that decides a shard's bytes. They are part of the shard's key.

Raise a version when a change makes the same file and settings give another shard: other tokens, targets,
bad records or notes. Stores then make those shards anew, and a run in flight keeps the ones that it has.
"""

from collections.abc import Mapping
from typing import Any

VERSIONS = {
    # Encoders.
    "documents": 1,  # `text`
    "tokens": 1,  # `tokens`, unless the file is read in place
    "examples": 1,  # `prompt` and `response`, `turns`, and `messages`
    "conversations": 2,  # `messages` alone: chat templates, and what is a target in their text
    "prompts": 2,  # `prompt` and `response` alone
    "pairs": 1,  # `chosen` and `rejected`
    "fields": 1,
    "xtuner_ranges": 1,
    # What several encoders use.
    "tokenizer": 1,
    "preprocess": 1,
    # The values that are stored of a column. Only the keys of columns record it.
    "columns": 1,
    # Which files a `dataset` has, and what its card says of them. Plans and locks record it. No key does.
    "listing": 2,
    # Readers, by the name of their format. One that is not listed is at version 1.
    "jsonl": 1,
    "json": 1,
    "csv": 2,
    "tsv": 2,
    "text": 2,
    "parquet": 1,
    "arrow": 1,
    "mds": 1,
    "msgpack.zstf": 1,
    "megatron": 1,
    "datatrove": 1,
    "flat": 1,
}

# If a file's shard has only bad records, the file is ingested again with this in its key. Raise the number
# when a reader learns a kind of file that it could not read at all. That reader's other shards stay valid.
SECOND_TRY = {"second_try": 1}

# For each key of a recipe, the code that runs if the key is set.
_USED_FOR = {
    "text": ["documents"],
    "tokens": ["tokens"],
    "prompt": ["examples", "prompts"],
    "turns": ["examples"],
    "messages": ["examples"],
    "chosen": ["pairs"],
    "template": ["conversations"],
    "fields": ["fields"],
    "ranges": ["xtuner_ranges"],
    "tokenizer": ["tokenizer"],
    "preprocess": ["preprocess"],
}


def raised_versions(*names: str) -> dict[str, int]:
    """The versions of `names` that are above 1. Keys and memos leave version 1 out."""
    return {name: VERSIONS[name] for name in sorted(names) if VERSIONS.get(name, 1) > 1}


def with_versions(recipe: Mapping[str, Any], *, in_place: bool = False) -> dict[str, Any]:
    """A recipe as a shard records it, with the versions of the code that would follow it today."""
    encoders = [] if in_place else [name for key in _USED_FOR if recipe.get(key) for name in _USED_FOR[key]]
    versions = raised_versions(recipe["format"], *encoders)
    plain = {key: value for key, value in recipe.items() if key != "versions"}
    return plain | {"versions": versions} if versions else plain
