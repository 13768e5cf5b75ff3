"""Best fit decreasing: each slice, the largest first, goes to the row with the least room that holds it.

Sizes are small integers, so a counting sort orders the slices, and a bitmap of the amounts of room that rows
have finds the best row. Both take about constant time a slice. In rows of 8, slices of sizes 3, 6, 2 and 4
are placed in the order 6, 4, 3, 2, and give the rows [3, 4] and [6, 2].
"""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64, lowest_bit
from planfeed.formats.common.jit import helper, lean_kernel


def best_fit(lengths: Array, sides: int, align: int, seq_len: int, row_of: Array) -> int:
    """Write each slice's row to `row_of`, and return the number of rows. No length may exceed `seq_len`.

    If `sides` is 2, each two slices are placed as one, and have one item of `row_of`.
    """
    capacity = seq_len // align  # Sizes and room are in units of `align`.
    sizes = row_of  # The one array holds first the sizes and then the rows, to save memory.
    by_size, top = np.zeros((2, capacity + 1), row_of.dtype)
    sorted_rows, below = np.empty((2, len(row_of) + 1), row_of.dtype)
    words = np.zeros((capacity >> 6) + 1, np.int64)
    summary = np.zeros((capacity >> 12) + 1, np.int64)
    _count_sizes(lengths, sides, align, sizes, by_size)
    rows = _choose_rows(by_size, sorted_rows, top, below, words, summary)
    _sizes_to_rows(by_size, sorted_rows, np.zeros(rows + 1, row_of.dtype), row_of)
    return rows


@helper
def _size(tokens: int, align: int) -> int:
    return tokens if align == 1 else (tokens + align - 1) // align


@lean_kernel
def _count_sizes(lengths: Array, sides: int, align: int, sizes: Array, counts: Array) -> None:
    for i in range(len(sizes)):
        size = _size(int64(lengths[np.uint64(i * sides)]), align)
        if sides == 2:
            size += _size(int64(lengths[2 * i + 1]), align)
        sizes[i] = size
        counts[sizes[i]] += 1


@lean_kernel
def _choose_rows(
    by_size: Array, sorted_rows: Array, top: Array, below: Array, words: Array, summary: Array
) -> int:
    """Write to `sorted_rows` the row of each slice, in order of falling size. Returns the number of rows.

    `by_size` comes with the count of each size, and leaves with that size's first index in `sorted_rows`.
    The rows with the same room form a stack: `top[room]` is its first row, and `below[row]` the next. Rows
    count from 1, so that 0 ends a stack. Bit `room` of `words` is set while that stack has a row.
    """
    capacity = len(by_size) - 1
    rows = 0
    placed = 0
    for size in range(capacity, 0, -1):
        end = placed + int64(by_size[size])
        by_size[size] = placed
        while placed < end:
            room = _next_set_bit(words, summary, size)
            if room < 0:  # Start a row.
                rows += 1
                row = rows
                room = capacity
            else:  # Pop a row, and clear the bits of a stack that is left empty.
                row = int64(top[room])
                top[room] = below[row]
                words[room >> 6] ^= int64(top[room] == 0) << (room & 63)
                summary[room >> 12] ^= int64(words[room >> 6] == 0) << (room >> 6 & 63)
            while room >= size and placed < end:  # No other row fits better than what is left of this one.
                sorted_rows[placed] = row
                placed += 1
                room -= size
            # Push the row on the stack for the room that it has left.
            below[row] = top[room]
            top[room] = row
            words[room >> 6] |= 1 << (room & 63)
            summary[room >> 12] |= 1 << (room >> 6 & 63)
    return rows


@lean_kernel
def _sizes_to_rows(next_of_size: Array, sorted_rows: Array, renumbered: Array, row_of: Array) -> None:
    """Replace each slice's size in `row_of` by its row. Rows are renumbered as their slices first appear."""
    seen = 0
    for i in range(len(row_of)):  # Slices of one size are sorted in the order given.
        size = row_of[i]
        row = sorted_rows[next_of_size[size]]
        next_of_size[size] += 1
        is_new = int64(renumbered[row] == 0)  # Arithmetic, since a branch here would often be mispredicted.
        seen += is_new
        renumbered[row] += is_new * seen
        row_of[i] = renumbered[row] - 1


@helper
def _next_set_bit(words: Array, summary: Array, bit: int) -> int:
    """The first set bit of `words` from `bit` on, or -1. Bit i of `summary` says that word i is not zero."""
    rest = words[bit >> 6] >> (bit & 63)
    if rest:
        return bit + lowest_bit(rest)
    next_word = (bit >> 6) + 1
    for i in range(next_word >> 6, len(summary)):
        nonzero_words = summary[i] & (-1 << max(0, next_word - (i << 6)))
        if nonzero_words:
            word = (i << 6) + lowest_bit(nonzero_words)
            return (word << 6) + lowest_bit(words[word])
    return -1
