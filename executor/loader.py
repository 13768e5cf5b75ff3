"""The loader: one rank's batches, and its position among them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from planfeed.executor.batch import Batch, BatchOptions, Collator, integer_dtype, one_of
from planfeed.executor.cache.reader import BlockPrefetcher, CachedReader, cache_settings, warn_if_short
from planfeed.executor.checkpoint import load_state, save_state
from planfeed.executor.collate.context_parallel import find_context_split
from planfeed.executor.collate.encoder_decoder import EncoderDecoderCollator
from planfeed.executor.collate.fields import FieldCollator
from planfeed.executor.collate.packed import PackedCollator
from planfeed.executor.prefetch import Prefetcher
from planfeed.executor.ranks import check_still_alone, find_topology, is_taken_as_alone, warn_if_among_workers
from planfeed.executor.read import fork as process
from planfeed.executor.read.checked import CheckingReader, refuse_unhashed
from planfeed.executor.read.mapped import Reader
from planfeed.executor.read.page_advice import PageAdvisor
from planfeed.executor.schedule import Schedule
from planfeed.executor.trace import Tracer, describe_attempt
from planfeed.formats.common.values import read_number
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.plan.directory import PathLike, Plan
from planfeed.formats.plan.manifest import Layout, StageSummary
from planfeed.formats.storage.locations import check_path, first_present, local_folder
from planfeed.formats.storage.remote import Remote
from planfeed.formats.topology import whole_number
from planfeed.formats.trace import content_hash

_FORMS: dict[str, Callable[[Layout, Iterable[str] | None, BatchOptions], Collator]] = {
    "decoder_only": PackedCollator,
    "encoder_decoder": EncoderDecoderCollator,
    "fields": FieldCollator,
}


class Loader:
    """The batches of one rank, in the order of a plan.

    As with a list, each loop begins at the start point: step 0, or where `seek` or
    `load_state_dict` put it. A loop that reaches the end resets the start point to 0.

    Args:
        plan: The plan's folder or URL.
        rank: The global rank. The default is `torch.distributed`'s if that is set up, then `RANK`.
        mesh: A dict of sizes or a torch `DeviceMesh`. The default is the plan's.
        dp_dims: The mesh's dimensions that split the data, if not `dp`, `dp_replicate` and `dp_shard`.
        data_rank: With `data_parallel_size`, says outright which share of each step to read.
        micro_batch_size: Rows a batch. It must divide this rank's share of every step.
        uneven: "pad" adds empty rows where the data ranks do not divide a step.
        outputs: The arrays that a batch holds. The default is `input_ids`, `labels` and `position_ids`.
        dtype: int64 or int32.
        ignore_index: The label of a token that is no target.
        padding_side: "left" puts a row's padding before its tokens.
        trim: Cut each batch to its longest row, rounded up to a multiple of 8.
        flatten: Give each batch as one row with no padding, as transformers takes it.
        context_split: Keep only this rank's part of each row, along the mesh's `cp`.
        context_rank: With `context_size`, says outright which part.
        prefetch: Batches to build ahead, on a thread. 0 starts no thread.
        io: "read" uses plain reads, for file systems where maps are slow or files may shrink.
        max_open_shards: The cap on maps, or under `io="read"` on descriptors.
        check_tokens: Check every token against its shard's hashes, and not just a few pages of each shard.
        trace: A folder in which to record each batch that a loop hands over, for `planfeed verify`.
        store: Where the store is now, if it has moved apart from the plan.
        data: Likewise for the folder of the data files that are read in place.
        storage: How to reach URLs, with the keys of a config's `storage`.
        cache: A folder for fetched blocks, which a node's ranks share. Without it they are kept in memory.
        cache_bytes: Its cap, such as "200GB". The default is half of its disk's room, or 256 MiB of memory.
    """

    def __init__(
        self,
        plan: PathLike,
        *,
        rank: int | None = None,
        mesh: Any = None,
        dp_dims: Iterable[str] | None = None,
        data_rank: int | None = None,
        data_parallel_size: int | None = None,
        micro_batch_size: int | None = None,
        uneven: Literal["error", "pad"] = "error",
        outputs: Iterable[str] | None = None,
        dtype: DTypeLike = "int64",
        ignore_index: int = -100,
        padding_side: Literal["right", "left"] = "right",
        trim: bool = False,
        flatten: bool = False,
        context_split: Literal["contiguous", "zigzag", "zigzag_per_slice"] | None = None,
        context_rank: int | None = None,
        context_size: int | None = None,
        prefetch: int = 4,
        io: Literal["mmap", "read"] = "mmap",
        max_open_shards: int | None = None,
        check_tokens: bool = False,
        trace: PathLike | None = None,
        store: PathLike | None = None,
        data: PathLike | None = None,
        storage: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_bytes: float | str | None = None,
    ) -> None:
        one_of("io", io, ["mmap", "read"])
        one_of("uneven", uneven, ["error", "pad"])
        if check_tokens not in (True, False):
            raise PlanfeedError(f"check_tokens must be True or False, not {brief(check_tokens)}.")
        check_path("The plan's folder", plan)
        trace, cache = _optional_folder("trace", trace), _optional_folder("cache", cache)
        self._plan = Plan(plan, _optional_folder("store", store), _optional_folder("data", data), storage)
        if check_tokens:
            refuse_unhashed(self._plan)
        manifest = self._plan.manifest
        self.topology = find_topology(
            manifest.mesh,
            rank=rank,
            mesh=mesh,
            dp_dims=dp_dims,
            data_rank=data_rank,
            data_parallel_size=data_parallel_size,
        )
        self._is_taken_as_alone = is_taken_as_alone(rank, mesh, data_rank)
        self._schedule = Schedule(
            manifest,
            self.topology.data_rank,
            self.topology.data_parallel_size,
            _optional_count("micro_batch_size", micro_batch_size),
            pads=uneven == "pad",
        )
        self._style = style = BatchOptions(
            dtype=integer_dtype(dtype),
            ignore_index=ignore_index,
            padding_side=padding_side,
            trim=trim,
            flatten=flatten,
            context_split=find_context_split(
                context_split, context_rank, context_size, self.topology, manifest
            ),
        )
        self.context_size = style.context_split.size if style.context_split else 1
        self._form = _FORMS[manifest.layout.kind](manifest.layout, outputs, style)
        self._prefetch = whole_number("prefetch", prefetch, least=0)
        self._mapped, self._cap = io == "mmap", _optional_count("max_open_shards", max_open_shards)
        self._cache, capacity = None, _optional_count("cache_bytes", _spelled_out(cache_bytes))
        self._checks_tokens = bool(check_tokens)  # Whatever goes through a cache is checked anyway.
        needs_remote_hashes = check_tokens and isinstance(first_present(self._plan.store_folders), Remote)
        if cache is not None or needs_remote_hashes or not self._plan.can_be_mapped:
            self._cache = cache_settings(self._plan, cache, capacity)
            warn_if_short(self._plan, self._cache)
        self._readers: dict[int, Reader] = {}  # by process: a fork may copy one in the middle of its work
        self._start = self._position = 0  # numbers of batches
        self._seeks = 0
        self._tracer = None
        if trace is not None:
            attempt = describe_attempt(manifest, self.topology, micro_batch_size, self.outputs, style)
            self._tracer = Tracer(local_folder(trace, "The trace"), attempt)

    @property
    def num_steps(self) -> int:
        return self._schedule.steps

    @property
    def fingerprint(self) -> str:
        return self._plan.manifest.fingerprint

    @property
    def stages(self) -> list[StageSummary]:
        return list(self._plan.manifest.stages)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._form.names

    def micro_steps(self, step: int) -> int:
        """The batches that each rank gets in a step."""
        return self._schedule.deal(_below("step", step, self.num_steps)).micro_steps

    def shape_of(self, number: int) -> tuple[int, int]:
        """The rows and `seq_len` of a batch, before any trimming, flattening or context split."""
        slot = self._schedule.slot(_below("batch", number, len(self)))
        return slot.rows, slot.stage.seq_len

    def __len__(self) -> int:
        """This rank's batches in the whole plan, wherever the start point is."""
        return self._schedule.batches

    def __iter__(self) -> Iterator[Batch]:
        if self._is_taken_as_alone:
            check_still_alone()
        warn_if_among_workers()
        self._position = self._start
        return self._loop(self._start, self._seeks)

    # Not `__getitem__`: torch would take the loader for a list, and read from 0 whatever the start point.
    def nth(self, number: int) -> Batch:
        """This rank's batch of that number, without moving the position."""
        return self._build(_below("batch", number, len(self)))

    def batch(self, step: int, micro_step: int = 0) -> Batch:
        """Any batch, without moving the position."""
        micro_step = _below("micro_step", micro_step, self.micro_steps(step))
        return self.nth(self._schedule.number(int(step), micro_step))

    def seek(self, step: int | None = None, *, stage: str | None = None, batch: int | None = None) -> None:
        """Move the start point, and any running loop, to a step, a stage's start or a batch's number."""
        if [step, stage, batch].count(None) != 2:
            raise PlanfeedError("seek takes one of a step, stage=NAME and batch=NUMBER.")
        if stage is not None:
            firsts = {each.name: each.first_step for each in self.stages}
            one_of("stage", stage, firsts)
            step = firsts[stage]
            if self._tracer and self._schedule.slot(self._position).micro_step == 0:
                self._tracer.record_jump(self._schedule.slot(self._position).step, step)
        if step is not None:
            batch = self._schedule.number(_below("step", step, self.num_steps, or_at=True))
        self._move(_below("batch", batch, len(self), or_at=True))

    def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """The position after the last batch handed over, or after that many batches, as JSON.

        It is the same on every rank.
        """
        number = self._position if after is None else _below("batch", after, len(self), or_at=True)
        return save_state(number, self._schedule, self._reader())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state of this plan, or of any other with the same steps so far."""
        self._move(load_state(state_dict, self._schedule, self._reader()))

    def close(self) -> None:
        """Let go of all shards now. They open again if the loader is used again."""
        self._reader().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers": {}}

    def _loop(self, number: int, seeks: int) -> Iterator[Batch]:
        owner, prefetcher = process.pid, self._prefetcher()
        try:
            while True:
                if seeks != self._seeks:
                    number, seeks = self._start, self._seeks
                if number >= self._schedule.batches:
                    self._start = 0
                    return
                if owner != process.pid:  # The thread stayed behind in the parent.
                    owner, prefetcher = process.pid, self._prefetcher()
                batch = prefetcher.get(number)
                if self._tracer:
                    self._tracer.record(batch)
                self._position = number = number + 1
                yield batch
        finally:
            if owner == process.pid:
                prefetcher.close()

    def _prefetcher(self) -> Prefetcher[Batch]:
        ahead = self._read_ahead()

        def build(number: int) -> Batch:
            ahead.before(number)
            return self._build(number)

        return Prefetcher(build, len(self), self._prefetch, ahead.close, may_stall=bool(self._cache))

    def _read_ahead(self, stride: int = 1) -> PageAdvisor | BlockPrefetcher:
        reader = self._reader()
        if isinstance(reader, CachedReader):
            return BlockPrefetcher(reader, self._schedule, stride)
        return PageAdvisor(reader, self._schedule)

    def _build(self, number: int) -> Batch:
        slot = self._schedule.slot(number)
        arrays = self._form.arrays(reader := self._reader(), slot)
        batch = Batch()
        for name in self._form.names:
            batch[name] = arrays[name]
        batch.step, batch.micro_step, batch.ends_step = slot.step, slot.micro_step, slot.ends_step
        batch.stage = slot.stage.name
        batch.loss_tokens = targets = reader.loss_tokens(slot)
        batch.loss_scale = self._schedule.ranks / (targets or 1)
        if self._tracer:  # Here, off the trainer's thread, and before any copy to a device.
            batch.content_hash = content_hash(batch)
        return batch

    def _reader(self) -> Reader:
        if (reader := self._readers.get(process.pid)) is None:
            if self._cache:
                reader = CachedReader(self._plan, self._cache)
            else:
                kind = CheckingReader if self._checks_tokens else Reader
                reader = kind(self._plan, mapped=self._mapped, cap=self._cap)
            self._readers = {process.pid: reader}
        return reader

    def _move(self, number: int) -> None:
        self._start = self._position = number
        self._seeks += 1


def _below(name: str, value: object, count: int, *, or_at: bool = False) -> int:
    number = whole_number(name, value, least=0)
    if number >= count + or_at:
        raise PlanfeedError(f"There is no {name} {number:,}: they go from 0 to {count - 1:,} here.")
    return number


def _spelled_out(size: object) -> object:
    number = read_number(size, in_bytes=True)
    return int(number) if number is not None and number >= 1 else size  # It may be a share of a disk.


def _optional_folder(name: str, value: PathLike | Literal[False] | None) -> PathLike | None:
    if value is None or value is False:
        return None
    check_path(f"The folder for {name}=", value)
    return value


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, least=1)
