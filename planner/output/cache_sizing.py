"""How large a cache a source needs when it is read from afar, and in what blocks to fetch it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from planfeed.formats.plan.manifest import Account, Caching, StageSummary
from planfeed.formats.shards.pages import PAGE_BYTES, cache_cost
from planfeed.planner.config.run import Config, WindowShuffle
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.steps.order import BLOCKS_PER_WINDOW

_LARGEST_BLOCK = 1024  # pages
_BOOKKEEPING = 1 << 16  # bytes, for the folders and for what each rank says that it will need
_BLOCKS_PER_RUN = 32  # A run of records shares a block with its neighbours, so 1/32 may be fetched twice.
_LEAST_STEPS = 24  # Ranks fetch up to 16 ahead, and even in lockstep each builds ahead at its own pace.
_FORESEEN = 1 << 27  # bytes. A loader looks no further ahead, so it could not choose more to keep.
_BLOCKS_PER_SOURCE, _LEAST_PAGES = 1 << 16, 16  # under a global shuffle
_SPARSE = 8  # A run that reads less than one token in this many would leave most of a large block unused.


def plan_caching(
    config: Config,
    ingested_files: Sequence[IngestedFile],
    accounts: Mapping[str, Account],
    stages: Sequence[StageSummary],
) -> dict[str, Caching]:
    sizes, records, tokens = Counter[str](), Counter[str](), Counter[str]()
    for each in ingested_files:
        sizes[each.source] += each.shard.payload.size
        records[each.source] += each.shard.records
        tokens[each.source] += each.shard.tokens
    step_tokens = max(stage.seq_len * span.global_batch_size for stage in stages for span in stage.spans)
    found = {}
    for name, account in accounts.items():
        size, shuffle = sizes[name], config.sources[name].shuffle
        record = size / max(records[name], 1)  # These two are means, in bytes.
        step = step_tokens * size / max(tokens[name], 1)
        if isinstance(shuffle, WindowShuffle):
            run = max(1, shuffle.window // BLOCKS_PER_WINDOW) * record
            block = _block(run / _BLOCKS_PER_RUN)
            window = shuffle.window * record + 2 * block * min(shuffle.window, BLOCKS_PER_WINDOW + 1)
            # Each run shares a block with the next, and in mid-epoch half of those wait for their second use.
            waiting = block * size / max(run, 1) / 2
            live = _in_use(window, step) + min(waiting, max(window, _FORESEEN))
        elif shuffle:
            is_sparse = _SPARSE * account.planned < tokens[name]
            block = (
                PAGE_BYTES if is_sparse else _block(max(size / _BLOCKS_PER_SOURCE, _LEAST_PAGES * PAGE_BYTES))
            )
            live = 2 * account.planned * (size / max(tokens[name], 1)) * (1 + block / max(record, 1))
        else:  # Packing moves records within its window.
            window = (
                config.pack_window * record if any(stage.packing == "best_fit" for stage in stages) else 0
            )
            block = _block(min(size / _BLOCKS_PER_RUN, max(window / _BLOCKS_PER_RUN, step)))
            live = _in_use(window, step) + 4 * block
        whole = size + account.files * PAGE_BYTES  # A file's last page is short.
        blocks = int(min(whole, live) // block) + 1
        found[name] = Caching(
            block, blocks * cache_cost(block) + account.files * cache_cost(0) + _BOOKKEEPING
        )
    return found


def _in_use(window: float, step: float) -> float:
    """The window in use and the next, or else the steps that a node's ranks span."""
    return max(2 * (window + step), min(_LEAST_STEPS * step, _FORESEEN))


def _block(size: float) -> int:
    """A power of two of pages, so that plans with much the same window share their blocks."""
    pages = int(min(max(size / PAGE_BYTES, 1), _LARGEST_BLOCK))
    return PAGE_BYTES << pages.bit_length() - 1
