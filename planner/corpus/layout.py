"""A corpus's layout, as plan.json records it."""

from collections.abc import Sequence

from planfeed.formats.plan.manifest import Layout
from planfeed.planner.config.run import Config
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.layouts import layout_for
from planfeed.planner.tokenizer.load import TokenizerFacts


def find_layout(config: Config, tokenizer: TokenizerFacts | None, files: Sequence[IngestedFile]) -> Layout:
    """The config's layout, with the ids that its batches need. The padding falls back on EOS, then on 0."""
    pad_candidates = [config.pad_id, *([tokenizer.pad, tokenizer.eos] if tokenizer else [])]
    pad_id = next((token for token in pad_candidates if token is not None), 0)
    recipes = (file.shard.recipe for file in files if file.shard.tokens)
    return layout_for(config.layout, config.fields).describe(config, pad_id, recipes)
