"""A batch of texts, which stays in Arrow's buffers for as long as nothing needs Python's strings."""

from typing import TypeAlias

import pyarrow as pa

Texts: TypeAlias = "pa.LargeStringArray | list[str]"  # An array is valid UTF-8, and has no nulls.


def as_list(texts: Texts) -> list[str]:
    return texts if isinstance(texts, list) else list(texts.to_numpy(zero_copy_only=False).tolist())


def as_arrow(texts: Texts) -> pa.LargeStringArray:
    """Raises UnicodeEncodeError for a lone surrogate."""
    return pa.array(texts, pa.large_string()) if isinstance(texts, list) else texts
