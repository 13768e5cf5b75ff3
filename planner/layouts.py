"""The layouts: what a row of a plan holds, and which settings go with that.

The rest of the planner asks one of these objects, and never tests a layout's name. docs/architecture.md
lists the steps to add a layout. The config imports this module, so its parts are typed `Any` here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import FieldShape, Layout


class RowLayout(ABC):
    """What the planner must know of a layout."""

    slices_per_record: ClassVar[int] = 1  # before packing cuts any
    # Each token is predicted from those before it in its slice, so a slice's first token is no target.
    is_causal: ClassVar[bool] = False
    # Ingest must make a context and one target of each record.
    separates_context: ClassVar[bool] = False
    # Ingest must make two sequences of each record, and a step counts its records in place of its targets.
    holds_pairs: ClassVar[bool] = False
    config_defaults: ClassVar[dict[str, object]] = {}  # of top-level keys

    def check_input(self, options: Any) -> None:  # noqa: B027
        """Raise `ValueError` if an input's options do not suit the layout."""

    @abstractmethod
    def check_stage(self, config: Any, stage: Any, name: str) -> None:
        """Refuse a stage whose settings do not suit the layout."""

    @abstractmethod
    def describe(self, config: Any, pad_id: int, recipes: Iterable[dict[str, Any]]) -> Layout:
        """The layout as plan.json records it. `recipes` are those of the shards that hold tokens."""


class DecoderOnly(RowLayout):
    """A row holds slices of any number of records, side by side."""

    is_causal = True

    def check_stage(self, config: Any, stage: Any, name: str) -> None:
        _refuse_decoder_start(config)

    def describe(self, config: Any, pad_id: int, recipes: Iterable[dict[str, Any]]) -> Layout:
        return Layout(kind="decoder_only", pad_id=pad_id)


class EncoderDecoder(RowLayout):
    """A row holds one record as two slices: a context and a target, each of up to `seq_len` tokens."""

    slices_per_record = 2
    separates_context = True
    config_defaults: ClassVar[dict[str, object]] = {"packing": "none"}

    def check_input(self, options: Any) -> None:
        if options.target_responses == "all" or options.target_prompts != "none":
            raise ValueError(
                "an encoder-decoder's target is the last response alone. Leave `target_responses` and "
                "`target_prompts` out."
            )
        if options.eos is False:
            raise ValueError("an encoder-decoder's target ends in EOS. Leave `eos` out, or give an id.")

    def check_stage(self, config: Any, stage: Any, name: str) -> None:
        _refuse_packing(stage, name, "layout: encoder_decoder")
        if any(each.too_long == "split" for source in config.sources.values() for each in source.inputs):
            raise PlanfeedError(
                "too_long: an encoder-decoder's record cannot be split. Use truncate, drop or error."
            )

    def describe(self, config: Any, pad_id: int, recipes: Iterable[dict[str, Any]]) -> Layout:
        eos_ids = {recipe["eos"] for recipe in recipes}
        if len(eos_ids) > 1:
            raise PlanfeedError(
                "layout: the inputs of an encoder-decoder must all end in one EOS. Set `eos` once."
            )
        return Layout(
            kind="encoder_decoder",
            pad_id=pad_id,
            eos_id=next(iter(eos_ids), 0),
            decoder_start_id=pad_id if config.decoder_start_id is None else config.decoder_start_id,
        )


class Preference(RowLayout):
    """A row holds whole records, each as two neighbouring slices: its chosen sequence, then its rejected one.

    Under `best_fit` they lie side by side. Under `none` a row is one pair, each side of up to `seq_len`.
    """

    slices_per_record = 2
    is_causal = True
    holds_pairs = True

    def check_input(self, options: Any) -> None:
        if options.too_long == "split":
            raise ValueError(
                "`too_long` is split, and with `layout: preference` a pair cannot be split. Use drop, "
                "truncate or error."
            )

    def check_stage(self, config: Any, stage: Any, name: str) -> None:
        _refuse_decoder_start(config)
        if stage.packing == "concat":
            raise PlanfeedError(
                f"Stage {name}: `packing: concat` cuts records, and with `layout: preference` a pair stays "
                "whole. Use best_fit or none."
            )
        if stage.packing != config.stages[0].packing:
            raise PlanfeedError(
                f"Stage {name}: its `packing` is {stage.packing}, and the first stage's is "
                f"{config.stages[0].packing}. With `layout: preference` the two give batches of different "
                "forms, so set it once, at the top level."
            )

    def describe(self, config: Any, pad_id: int, recipes: Iterable[dict[str, Any]]) -> Layout:
        return Layout(kind="preference", pad_id=pad_id, one_pair_a_row=config.stages[0].packing == "none")


class Fields(RowLayout):
    """A row holds one record of fixed-size arrays, which counts as one token."""

    config_defaults: ClassVar[dict[str, object]] = {"packing": "none"}

    def check_stage(self, config: Any, stage: Any, name: str) -> None:
        if config.layout == DEFAULT_LAYOUT:
            _refuse_decoder_start(config)
        if config.layout != DEFAULT_LAYOUT or stage.seq_len != 1 or stage.tokens is not None:
            raise PlanfeedError(
                f"Stage {name}: with `fields` a row is one record and has no tokens, so `layout`, and a "
                "stage's `seq_len` and `tokens`, do not apply. Give its length in `steps` or `epochs`."
            )
        _refuse_packing(stage, name, "fields")

    def describe(self, config: Any, pad_id: int, recipes: Iterable[dict[str, Any]]) -> Layout:
        shapes = [FieldShape(field.name, field.dtype, field.dims) for field in config.fields]
        return Layout(kind="fields", fields=shapes)


DEFAULT_LAYOUT = "decoder_only"

# By `Layout.kind`.
LAYOUTS: dict[str, RowLayout] = {
    "decoder_only": DecoderOnly(),
    "encoder_decoder": EncoderDecoder(),
    "preference": Preference(),
    "fields": Fields(),
}


def layout_for(name: object, fields: object) -> RowLayout:
    """The layout that a config's `layout` and `fields` choose. They need not have been checked yet."""
    return LAYOUTS["fields"] if fields is not None else LAYOUTS.get(str(name), LAYOUTS[DEFAULT_LAYOUT])


def _refuse_decoder_start(config: Any) -> None:
    if config.decoder_start_id is not None:
        raise PlanfeedError("decoder_start_id: it applies only with `layout: encoder_decoder`.")


def _refuse_packing(stage: Any, name: str, setting: str) -> None:
    if (stage.packing, stage.align) != ("none", 1):
        raise PlanfeedError(
            f"Stage {name}: with `{setting}` a row is one record. Use `packing: none`, and no `align`."
        )
