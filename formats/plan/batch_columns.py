"""batch_columns.npy: for each slice, its record's values of the columns that batches carry.

A slice has an 8-byte cell for each column of its stage, in the order of their names. A value lies at the
start of its cell, and all other bytes are 0, as are the cells that only other stages need.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from planfeed.formats.common.arrays import Array

BatchColumnType: TypeAlias = Literal["float32", "int64", "bool"]
BatchColumns: TypeAlias = Mapping[str, BatchColumnType]  # of one stage, by name

CELL = np.dtype("<i8")

# The names that no column can have, since a batch has an output of that name in some layout.
OUTPUT_NAMES = frozenset(
    {"input_ids", "labels", "position_ids", "shift_labels", "attention_mask", "sequence_id", "loss_mask"}
    | {"cu_seqlens", "max_seqlen", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
    | {"seq_idx", "decoder_input_ids", "decoder_attention_mask", "row_mask", "source_id", "completion_mask"}
    | {"slice_id", "slice_source", "record_ids", "step", "ends_step", "loss_tokens", "loss_scale"}
)


def column_views(cells: Array, columns: BatchColumns) -> dict[str, Array]:
    """Each of a stage's columns in its own type, as a view of some slices' cells."""
    return {
        name: cells[:, number : number + 1].view(columns[name])[:, 0]
        for number, name in enumerate(sorted(columns))
    }
