"""Tokenizes a response as the continuation of its prompt.

Tokenizers from SentencePiece put a space before a text's first word. A response that is tokenized alone
would get that space, and a model would learn to write it. So the response is tokenized after other text,
whose tokens are then cut off.
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.planner.chat.char_to_token import Encode

_NEVER_MERGED = "\ufdd0"  # a noncharacter, so no token joins it to the text after it


def continuation(encode: Encode, prompt: str, response: str, alone: Array) -> Array:
    """The response's tokens after the prompt's own. `alone` is what it has as a text by itself."""
    # The prompt will not do if a token spans its end, as " Yes" does after "A: ".
    for context in filter(None, [prompt, _NEVER_MERGED, "\n"]):
        (length, _), tokens = encode([context, context + response])
        before, joined = tokens[:length], tokens[length:]
        if np.array_equal(joined[:length], before):
            return joined[length:]
    return alone
