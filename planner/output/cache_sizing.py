"""How large a cache a source needs when it is read from a URL, and in what blocks to fetch it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from planfeed.formats.plan.manifest import Account, Caching, StageSummary
from planfeed.formats.shards.pages import PAGE_BYTES, cache_cost
from planfeed.formats.shards.shard import Shard
from planfeed.planner.config.run import Config, WindowShuffle
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.steps.order import RUNS_PER_WINDOW

_MOST_BLOCK_PAGES = 1024
_BOOKKEEPING_BYTES = 1 << 16  # for the cache's folders, and each rank's list of the blocks it will need
# A run of consecutive records shares a block with its neighbours, so 1/32 of it may be fetched twice.
_BLOCKS_PER_RUN = 32
# Ranks fetch up to 16 steps ahead, and even in lockstep each builds batches ahead at its own pace.
_LEAST_STEPS = 24
_LOOKAHEAD_BYTES = 1 << 27  # A loader looks no further ahead, so it could not choose more to keep.

# These three apply under a global shuffle.
_BLOCKS_PER_SOURCE = 1 << 16
_LEAST_BLOCK_PAGES = 16
_SPARSE = 8  # A plan that reads less than one token in this many would leave most of a large block unused.


@dataclass(frozen=True)
class _Sizes:
    """The sizes of a source's payloads."""

    tokens: int
    total_bytes: int
    record_bytes: float  # on average
    step_bytes: float  # if the plan's largest step held only this source


def plan_caching(
    config: Config,
    files: Sequence[IngestedFile],
    accounts: Mapping[str, Account],
    groups: Mapping[str, Account],
    stages: Sequence[StageSummary],
) -> dict[str, Caching]:
    """Each source's block size, and the cache that lets a node fetch a block only once in an epoch.

    The members of a source with `split_by` share its files, so it counts as one. `groups` has its account.
    """
    members = defaultdict(list)
    for name, account in accounts.items():
        members[name if name in config.sources else name.rpartition("/")[0]].append(account)
    shards_of_source = defaultdict(list)
    for file in files:
        shards_of_source[file.source].append(file.shard)
    step_tokens = max(stage.seq_len * run.global_batch_size for stage in stages for run in stage.spans)
    # Best fit moves records within its window. The other kinds of packing keep their order.
    pack_window = config.pack_window if any(stage.packing == "best_fit" for stage in stages) else 0

    caching = {}
    for name, source in config.sources.items():
        account = groups.get(name) or accounts[name]
        sizes = _sizes(shards_of_source[name], step_tokens)
        if source.shuffle is True:
            block_bytes, live_bytes = _under_global_shuffle(sizes, account.planned)
        else:
            window = source.shuffle.window if isinstance(source.shuffle, WindowShuffle) else pack_window
            needs_of = _under_window_shuffle if source.shuffle else _unshuffled
            block_bytes, _ = needs_of(_with_gaps(sizes, account), window)
            # The members read the same files at different positions, so their needs add up.
            live_bytes = sum(needs_of(_with_gaps(sizes, each), window)[1] for each in members[name])
        whole_source = sizes.total_bytes + account.files * PAGE_BYTES  # A file's last page is short.
        blocks = int(min(whole_source, live_bytes) // block_bytes) + 1
        cache_bytes = blocks * cache_cost(block_bytes) + account.files * cache_cost(0) + _BOOKKEEPING_BYTES
        caching[name] = Caching(block_bytes, cache_bytes)
    return caching


def _sizes(shards: Sequence[Shard], step_tokens: int) -> _Sizes:
    tokens = sum(shard.tokens for shard in shards)
    records = sum(shard.records for shard in shards)
    total = sum(shard.payload.size for shard in shards)
    return _Sizes(tokens, total, total / max(records, 1), step_tokens * total / max(tokens, 1))


def _with_gaps(sizes: _Sizes, account: Account) -> _Sizes:
    """The sizes for reading runs of selected records, whose blocks also hold the records between them."""
    selected = account.selection.tokens_after if account.selection else 0
    spread = sizes.tokens / selected if selected else 1
    return replace(sizes, record_bytes=spread * sizes.record_bytes, step_bytes=spread * sizes.step_bytes)


# Each of the next three returns a block size, and the bytes that must be in the cache at once.


def _under_window_shuffle(sizes: _Sizes, window: int) -> tuple[int, float]:
    run_bytes = max(1, window // RUNS_PER_WINDOW) * sizes.record_bytes
    block = _round_block(run_bytes / _BLOCKS_PER_RUN)
    window_bytes = window * sizes.record_bytes + 2 * block * min(window, RUNS_PER_WINDOW + 1)
    # Each run shares a block with the next, and in mid-epoch half of those blocks await their second use.
    waiting = block * sizes.total_bytes / max(run_bytes, 1) / 2
    return block, _in_use(window_bytes, sizes.step_bytes) + min(waiting, max(window_bytes, _LOOKAHEAD_BYTES))


def _under_global_shuffle(sizes: _Sizes, planned_tokens: int) -> tuple[int, float]:
    if _SPARSE * planned_tokens < sizes.tokens:
        block = PAGE_BYTES
    else:
        block = _round_block(max(sizes.total_bytes / _BLOCKS_PER_SOURCE, _LEAST_BLOCK_PAGES * PAGE_BYTES))
    # Any block may be needed again, so keep all that are fetched, with a margin of two.
    token_bytes = sizes.total_bytes / max(sizes.tokens, 1)
    return block, 2 * planned_tokens * token_bytes * (1 + block / max(sizes.record_bytes, 1))


def _unshuffled(sizes: _Sizes, pack_window: int) -> tuple[int, float]:
    window_bytes = pack_window * sizes.record_bytes
    wanted = max(window_bytes / _BLOCKS_PER_RUN, sizes.step_bytes)
    block = _round_block(min(sizes.total_bytes / _BLOCKS_PER_RUN, wanted))
    return block, _in_use(window_bytes, sizes.step_bytes) + 4 * block


def _in_use(window_bytes: float, step_bytes: float) -> float:
    """The bytes of the current window and the next, or of the steps that a node's ranks span, if more."""
    return max(2 * (window_bytes + step_bytes), min(_LEAST_STEPS * step_bytes, _LOOKAHEAD_BYTES))


def _round_block(size: float) -> int:
    """Round down to a power of two of pages, so that plans with similar windows share their blocks."""
    pages = int(min(max(size / PAGE_BYTES, 1), _MOST_BLOCK_PAGES))
    return PAGE_BYTES << (pages.bit_length() - 1)
