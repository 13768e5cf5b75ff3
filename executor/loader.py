"""The loader: one rank's batches, and its position among them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from planfeed.executor.batch import Batch
from planfeed.executor.cache.reader import CachedReader, cache_settings, warn_if_short
from planfeed.executor.checkpoint import load_state, save_state
from planfeed.executor.collate.builder import BatchBuilder
from planfeed.executor.collate.context_parallel import find_context_split
from planfeed.executor.collate.options import BatchOptions, integer_dtype
from planfeed.executor.pickling import PicklesAsArguments, mesh_arguments, refuse_if_replaced
from planfeed.executor.prefetch import Prefetcher
from planfeed.executor.ranks import check_still_alone, find_topology, is_taken_as_alone, warn_if_among_workers
from planfeed.executor.read import fork
from planfeed.executor.read.checked import CheckedReader, refuse_unhashed
from planfeed.executor.read.mapped import MappedReader
from planfeed.executor.read.reader import Reader
from planfeed.executor.schedule import Schedule
from planfeed.executor.trace import Tracer, content_hash, describe_attempt
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.values import names_in, one_of, read_number, whole_number
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.plan.directory import PathLike, Plan, read_manifest
from planfeed.formats.plan.manifest import StageSummary
from planfeed.formats.storage.locations import check_path, first_present, local_folder
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage


class Loader(PicklesAsArguments):
    """The batches of one rank, in the order of a plan.

    As with a list, each loop begins at the start point: step 0, or where `seek` or
    `load_state_dict` put it. A loop that reaches the end resets the start point to 0.

    Args:
        plan: The plan's folder or URL.
        rank: The global rank. The default is `torch.distributed`'s if that is set up, then `RANK`.
        mesh: A dict of sizes or a torch `DeviceMesh`. The default is the plan's.
        dp_dims: The mesh's dimensions that split the data, if not `dp`, `dp_replicate` and `dp_shard`.
        data_rank: With `data_parallel_size`, names this rank's share of each step, in place of a mesh.
        micro_batch_size: The rows in a batch. It must divide this rank's share of every step.
        uneven: "pad" adds empty rows where the data ranks do not divide a step.
        outputs: The arrays that a batch holds. The default is `input_ids`, `labels`, `position_ids` and the
            plan's `batch_columns`.
        extra_outputs: More arrays, beside those.
        dtype: int64 or int32.
        ignore_index: The label of a token that is no target.
        padding_side: "left" puts a row's padding before its tokens.
        trim: Cut each batch to its longest row, rounded up to a multiple of 8.
        flatten: Give each batch as one row with no padding, as transformers takes it.
        context_split: Keep only this rank's part of each row, along the mesh's `cp`.
        context_rank: With `context_size`, names that part, in place of a mesh.
        prefetch: Batches to build ahead, on a thread. 0 starts no thread.
        io: "read" uses plain reads, for file systems where maps are slow or files may shrink.
        max_open_shards: The cap on maps, or under `io="read"` on descriptors.
        check_tokens: Check every token against its shard's hashes, and not just a few pages of each shard.
        trace: A folder in which to record each batch that a loop hands over, for `planfeed verify`.
        store: Where the store is now, if it has moved apart from the plan.
        data: Where the data files that are read in place are now, if they have moved.
        storage: How to reach URLs, with the keys of a config's `storage`.
        cache: A folder for fetched blocks, which a node's ranks share. Without it they are kept in memory.
        cache_bytes: The cache's size, such as "200GB". The default is half the free disk. In memory it is
            256 MiB, or 64 MiB for a baked plan.
    """

    _OWN_ATTRIBUTES = frozenset(
        {"topology", "context_size", "_arguments", "_plan", "_is_taken_as_alone", "_schedule", "_options"}
        | {"_builder", "_prefetch", "_use_maps", "_max_open_shards", "_cache", "_checks_tokens", "_readers"}
        | {"_start", "_position", "_seeks", "_tracer"}
    )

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
        extra_outputs: Iterable[str] | None = None,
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
        trace = _optional_folder("trace", trace)
        cache = _optional_folder("cache", cache)
        store = _optional_folder("store", store)
        data = _optional_folder("data", data)
        self._plan = Plan(plan, store, data, storage)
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
        self._options = options = BatchOptions(
            dtype=integer_dtype(dtype),
            ignore_index=ignore_index,
            padding_side=padding_side,
            trim=bool(trim),
            flatten=bool(flatten),
            context_split=find_context_split(
                context_split, context_rank, context_size, self.topology, manifest
            ),
        )
        self.context_size = options.context_split.size if options.context_split else 1
        extra_outputs = () if extra_outputs is None else names_in("extra_outputs", extra_outputs)
        self._builder = BatchBuilder(manifest, outputs, extra_outputs, options, self._schedule.ranks)
        self._prefetch = whole_number("prefetch", prefetch, least=0)
        self._use_maps = io == "mmap"
        self._max_open_shards = _optional_count("max_open_shards", max_open_shards)
        capacity = _optional_count("cache_bytes", _parse_size(cache_bytes))
        self._cache = None
        self._checks_tokens = bool(check_tokens)  # Whatever goes through a cache is checked anyway.
        needs_remote_hashes = check_tokens and isinstance(first_present(self._plan.store_folders), Remote)
        if cache is not None or needs_remote_hashes or not self._plan.can_be_mapped:
            self._cache = cache_settings(self._plan, cache, capacity)
            warn_if_short(self._plan, self._cache)
        self._readers: dict[int, Reader] = {}  # by process id: a fork may copy a reader in mid-batch
        self._start = 0  # the batch at which the next loop begins
        self._position = 0  # the batch after the last one handed over
        self._seeks = 0  # A running loop notices a seek by this count.
        self._tracer = None
        if trace is not None:
            attempt = describe_attempt(
                manifest, self.topology, micro_batch_size, self._builder.names, options
            )
            self._tracer = Tracer(local_folder(trace, "The trace"), attempt)
        # The arguments for a copy, which may be made in another folder and under another launcher.
        self._arguments = {
            "plan": str(self._plan.path),
            "micro_batch_size": micro_batch_size,
            "uneven": uneven,
            "outputs": self._builder.names,
            "extra_outputs": extra_outputs,
            **options.as_arguments(),
            "prefetch": prefetch,
            "io": io,
            "max_open_shards": max_open_shards,
            "check_tokens": check_tokens,
            "trace": str(self._tracer.folder) if self._tracer else None,
            "store": None if store is None else str(self._plan.store_folders[0]),
            "data": None if data is None else str(self._plan.data_folders[0]),
            "cache": str(self._cache.folder) if self._cache and self._cache.folder else None,
            "cache_bytes": self._cache.capacity if self._cache else capacity,
        }

    @property
    def num_steps(self) -> int:
        return self._schedule.steps

    @property
    def max_slices(self) -> int:
        """An upper bound on the slices in any batch, for attention kernels that need fixed shapes."""
        if not self._plan.manifest.max_row_slices:
            raise PlanfeedError(
                f"{self._plan.path} is of format version 1, which does not record its most slices in a row. "
                "`planfeed plan OLD -o NEW` makes the same plan in today's format."
            )
        return self._plan.manifest.max_row_slices * self._schedule.max_rows

    @property
    def fingerprint(self) -> str:
        return self._plan.manifest.fingerprint

    @property
    def stages(self) -> list[StageSummary]:
        return list(self._plan.manifest.stages)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._builder.names

    @cached_property  # Unlike a property, it lets a subclass keep an attribute of this name.
    def sources(self) -> list[str]:
        """The sources' names, which `source_id` and `slice_source` index."""
        return list(self._plan.manifest.sources)

    def micro_steps(self, step: int) -> int:
        """The number of batches that each rank gets in a step."""
        return self._schedule.split_of(_below("step", step, self.num_steps)).micro_steps

    def shape_of(self, number: int) -> tuple[int, int]:
        """The rows and `seq_len` of a batch, before any trimming, flattening or context split."""
        scheduled = self._schedule.batch(_below("batch", number, len(self)))
        sides = 2 if self._plan.manifest.layout.one_pair_a_row else 1
        return sides * scheduled.rows, scheduled.stage.seq_len

    def __len__(self) -> int:
        """The number of this rank's batches in the whole plan, wherever the start point is."""
        return self._schedule.batches

    def __iter__(self) -> Iterator[Batch]:
        if self._is_taken_as_alone:
            check_still_alone()
        warn_if_among_workers()
        self._position = self._start
        return self._loop(self._start, self._seeks)

    # With `__getitem__`, torch would treat the loader as a list, and ignore the start point.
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
            first_steps = {each.name: each.first_step for each in self.stages}
            one_of("stage", stage, first_steps)
            step = first_steps[stage]
        if step is not None:
            batch = self._schedule.number(_below("step", step, self.num_steps, or_at=True))
        number = self._loadable(_below("batch", batch, len(self), or_at=True))
        if stage is not None and self._tracer:
            current = self._schedule.batch(self._position)
            if current.micro_step == 0:
                self._tracer.record_jump(current.step, first_steps[stage])
        self._move(number)

    def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """The position after the last batch handed over, or after that many batches, as JSON.

        It is the same on every rank.
        """
        number = self._position if after is None else _below("batch", after, len(self), or_at=True)
        return save_state(number, self._schedule, self._reader().rows)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state of this plan, or of any other plan with the same steps so far."""
        self._move(self._loadable(self._batch_after(state_dict)))

    def close(self) -> None:
        """Close all shards now. They open again if the loader is used again."""
        self._reader().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _save(self) -> dict[str, Any]:
        return {
            "arguments": self._arguments,
            "storage": dict(vars(self._plan.storage)),
            "topology": dict(vars(self.topology)),
            "is_taken_as_alone": self._is_taken_as_alone,
            "files_digest": digest_of(self._plan.manifest.files),
            "start": self._start,
            "position": self._position,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        arguments = {**saved["arguments"], **mesh_arguments(saved["topology"])}
        arguments["storage"] = Storage(**saved["storage"])
        # First, since another plan may refuse these arguments with an error that would mislead.
        refuse_if_replaced(read_manifest(arguments["plan"], arguments["storage"]), saved)
        with warnings.catch_warnings():  # The original has warned of a small cache already.
            warnings.filterwarnings("ignore", "The cache in")
            Loader.__init__(self, **arguments)
        refuse_if_replaced(self._plan.manifest, saved)
        self._is_taken_as_alone = saved["is_taken_as_alone"]
        self._start = saved["start"]
        self._position = saved["position"]

    def _loop(self, number: int, seeks_seen: int) -> Iterator[Batch]:
        """Yield the batches from `number` on, following any seek, and surviving a fork."""
        pid = fork.pid
        prefetcher = self._prefetcher()
        try:
            while True:
                if seeks_seen != self._seeks:
                    seeks_seen = self._seeks
                    number = self._start
                if number >= self._schedule.batches:
                    self._start = 0
                    return
                if pid != fork.pid:  # The prefetcher's thread stayed behind in the parent.
                    pid = fork.pid
                    prefetcher = self._prefetcher()
                batch = prefetcher.get(number)
                if self._tracer:
                    self._tracer.record(batch)
                number += 1
                self._position = number
                yield batch
        finally:
            if pid == fork.pid:
                prefetcher.close()

    def _prefetcher(self) -> Prefetcher[Batch]:
        read_ahead = self._reader().read_ahead(self._schedule, stride=1)

        def build(number: int) -> Batch:
            read_ahead.before(number)
            return self._build(number)

        return Prefetcher(build, len(self), self._prefetch, read_ahead.close)

    def _build(self, number: int) -> Batch:
        batch = self._builder.build(self._reader(), self._schedule.batch(number))
        if self._tracer:  # Hash here, off the trainer's thread, and before any copy to a device.
            batch.content_hash = content_hash(batch, self._plan.manifest.layout)
        return batch

    def _reader(self) -> Reader:
        """This process's reader, which is made when it is first needed."""
        reader = self._readers.get(fork.pid)
        if reader is None:
            reader = self._new_reader()
            self._readers = {fork.pid: reader}
        return reader

    def _new_reader(self) -> Reader:
        if self._cache:
            return CachedReader(self._plan, self._cache)
        mapped = MappedReader(self._plan, use_maps=self._use_maps, max_open_shards=self._max_open_shards)
        return CheckedReader(self._plan, mapped) if self._checks_tokens else mapped

    def _batch_after(self, state: Mapping[str, Any]) -> int:
        return load_state(state, self._schedule, self._reader().rows)

    def _loadable(self, number: int) -> int:
        """Check that a loop can begin at this batch. It can always begin at the plan's end."""
        if number < len(self):
            self._plan.require_tokens(self._schedule.batch(number).step)
        return number

    def _move(self, number: int) -> None:
        self._start = self._position = number
        self._seeks += 1


def _below(name: str, value: object, count: int, *, or_at: bool = False) -> int:
    """Check that a step's or batch's number is below `count`. With `or_at`, it may equal `count`."""
    number = whole_number(name, value, least=0)
    if number >= count + or_at:
        raise PlanfeedError(f"There is no {name} {number:,}: they go from 0 to {count - 1:,} here.")
    return number


def _parse_size(size: object) -> object:
    """Turn "200GB" or a float into whole bytes. Anything else is returned for the caller to refuse."""
    number = read_number(size, in_bytes=True)
    return int(number) if number is not None and number >= 1 else size


def _optional_folder(name: str, value: PathLike | Literal[False] | None) -> PathLike | None:
    if value is None or value is False:
        return None
    check_path(f"The folder for {name}=", value)
    return value


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, least=1)
