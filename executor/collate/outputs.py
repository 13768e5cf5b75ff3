"""The table of a batch's outputs. docs/api.md says what each one holds.

To add an output, give it a line here, and compute it in the collator of each layout that lists it.
builder.py makes those that have a value for each slice or step, in every layout.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from planfeed.executor.collate.options import BatchOptions
from planfeed.formats.common.values import names_in, one_of
from planfeed.formats.plan.manifest import Layout, Manifest


@dataclass(frozen=True)
class Output:
    # What the output has one value for. A context split cuts those that have one for each position.
    per: Literal["position", "segment", "slice", "row", "batch", "step"]
    is_default: bool = False
    alias_of: str | None = None  # transformers' name for another output, offered only under `flatten`


_OF_EVERY_LAYOUT = {
    "source_id": Output("row"),
    "slice_id": Output("position"),
    "slice_source": Output("slice"),
    "record_ids": Output("slice"),
    # The batch's attributes of these names.
    "step": Output("step"),
    "ends_step": Output("step"),
    "loss_tokens": Output("step"),
    "loss_scale": Output("step"),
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


def _outputs_of_pairs(*defaults: str) -> dict[str, Output]:
    outputs = PACKED_OUTPUTS | {"completion_mask": Output("position")}
    return {name: replace(output, is_default=name in defaults) for name, output in outputs.items()}


_PACKED_PAIR_OUTPUTS = _outputs_of_pairs("input_ids", "labels", "position_ids", "slice_id")
_PAIR_OUTPUTS = _outputs_of_pairs("input_ids", "attention_mask", "completion_mask")  # TRL takes these.


def outputs_of(layout: Layout) -> dict[str, Output]:
    """A layout's table. Each plan of fields names its own."""
    match layout.kind:
        case "decoder_only":
            return PACKED_OUTPUTS
        case "preference":
            return _PACKED_PAIR_OUTPUTS if layout.is_packed else _PAIR_OUTPUTS
        case "encoder_decoder":
            return ENCODER_DECODER_OUTPUTS
        case "fields":
            names = [*(field.name for field in layout.fields), "row_mask"]
            return dict.fromkeys(names, Output("row", is_default=True))


def offered_outputs(manifest: Manifest) -> dict[str, Output]:
    """The outputs of a plan. A field hides a common output of the same name."""
    columns = (name for stage in manifest.stages for name in stage.batch_columns)
    outputs = outputs_of(manifest.layout) | dict.fromkeys(columns, Output("slice", is_default=True))
    return outputs | {name: output for name, output in _OF_EVERY_LAYOUT.items() if name not in outputs}


def default_outputs(offered: Mapping[str, Output]) -> tuple[str, ...]:
    return tuple(name for name, output in offered.items() if output.is_default)


def choose_outputs(
    asked: Iterable[str] | None, extra: Iterable[str], offered: Mapping[str, Output], options: BatchOptions
) -> tuple[str, ...]:
    """Check the loader's `outputs=` and `extra_outputs=`, and return their names without repeats."""
    offered = {name: output for name, output in offered.items() if options.flatten or not output.alias_of}
    if asked is None:
        asked = default_outputs(offered)
        if options.context_split and "shift_labels" in offered:
            asked = ["shift_labels" if name == "labels" else name for name in asked]
    names = names_in("outputs", asked)
    for name in names or [""]:  # An empty list is refused too.
        one_of("outputs", name, offered)
    for name in extra:
        one_of("extra_outputs", name, offered)
    return tuple(dict.fromkeys([*names, *extra]))
