"""What a plan's rows are: packed tokens, pairs for an encoder-decoder, or fields."""

from collections.abc import Sequence

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import FieldShape, Layout
from planfeed.planner.config.run import Config
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.tokenizer.load import TokenizerFacts


def find_layout(config: Config, tokenizer: TokenizerFacts | None, shards: Sequence[IngestedFile]) -> Layout:
    if config.fields:
        shapes = [FieldShape(each.name, each.dtype, each.dims) for each in config.fields]
        return Layout(kind="fields", fields=shapes)
    known = [config.pad_id, *([tokenizer.pad, tokenizer.eos] if tokenizer else [])]
    pad_id = next((token for token in known if token is not None), 0)
    if config.layout == "decoder_only":
        return Layout(kind="decoder_only", pad_id=pad_id)
    ends = {each.shard.recipe["eos"] for each in shards if each.shard.tokens}
    if len(ends) > 1:
        raise PlanfeedError(
            "layout: the inputs of an encoder-decoder must all end in one EOS. Set `eos` once."
        )
    start_id = pad_id if config.decoder_start_id is None else config.decoder_start_id
    return Layout(
        kind="encoder_decoder", pad_id=pad_id, eos_id=next(iter(ends), 0), decoder_start_id=start_id
    )
