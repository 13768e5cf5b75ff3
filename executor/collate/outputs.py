"""The table of a batch's outputs. docs/api.md says what each one holds.

To add an output, give it a line here, and compute it in the collator of each layout that lists it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from planfeed.formats.common.values import names_in, one_of
from planfeed.formats.plan.manifest import Layout


@dataclass(frozen=True)
class Output:
    # What the output has one value for. A context split cuts those that have one for each position.
    per: Literal["position", "segment", "row", "batch"]
    is_default: bool = False
    alias_of: str | None = None  # transformers' name for another output, offered only under `flatten`


_OF_EVERY_LAYOUT = {
    "source_id": Output("row"),
}

PACKED_OUTPUTS = {
    "input_ids": Output("position", is_default=True),
    "labels": Output("position", is_default=True),
    "position_ids": Output("position", is_default=True),
    "shift_labels": Output("position"),
    "attention_mask": Output("position"),
    "sequence_id": Output("position"),
    "loss_mask": Output("position"),
    "cu_seqlens": Output("segment"),
    "max_seqlen": Output("batch"),
    **_OF_EVERY_LAYOUT,
    "cu_seq_lens_q": Output("segment", alias_of="cu_seqlens"),
    "cu_seq_lens_k": Output("segment", alias_of="cu_seqlens"),
    "max_length_q": Output("batch", alias_of="max_seqlen"),
    "max_length_k": Output("batch", alias_of="max_seqlen"),
    "seq_idx": Output("position", alias_of="sequence_id"),
}

ENCODER_DECODER_OUTPUTS = {
    "input_ids": Output("position", is_default=True),
    "attention_mask": Output("position", is_default=True),
    "labels": Output("position", is_default=True),
    "decoder_input_ids": Output("position", is_default=True),
    "decoder_attention_mask": Output("position", is_default=True),
    **_OF_EVERY_LAYOUT,
}


def field_outputs(layout: Layout) -> dict[str, Output]:
    """The outputs of a plan of fields. A field hides a common output of the same name."""
    names = [*(field.name for field in layout.fields), "row_mask"]
    outputs = dict.fromkeys(names, Output("row", is_default=True))
    return outputs | {name: output for name, output in _OF_EVERY_LAYOUT.items() if name not in outputs}


def default_outputs(offered: Mapping[str, Output]) -> tuple[str, ...]:
    return tuple(name for name, output in offered.items() if output.is_default)


def choose_outputs(asked: Iterable[str] | None, offered: Mapping[str, Output]) -> tuple[str, ...]:
    """Check the loader's `outputs=`, and return its names without repeats. None gives the defaults."""
    names = default_outputs(offered) if asked is None else names_in("outputs", asked)
    for name in names or [""]:  # An empty list is refused too.
        one_of("outputs", name, offered)
    return tuple(dict.fromkeys(names))
