"""Recording each batch that a loader hands over."""

import os
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np
import xxhash

from planfeed.executor.batch import Batch
from planfeed.executor.collate.options import BatchOptions
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.checksums import RECORD
from planfeed.formats.plan.manifest import Layout, Manifest
from planfeed.formats.topology import Topology
from planfeed.formats.trace import SUFFIX, Attempt


class Tracer:
    """Appends a line to the trace for each batch.

    Each process writes a file of its own, so two processes that claim one rank cannot mix their lines.
    """

    def __init__(self, folder: Path, attempt: Attempt) -> None:
        self.folder = folder.absolute()
        self._attempt = attempt
        self._descriptors: dict[int, int] = {}  # by process
        with explaining("make the trace folder", folder):  # Fail now, and not at the first batch.
            folder.mkdir(parents=True, exist_ok=True)

    def record(self, batch: Batch) -> None:
        self._append(f"{batch.step} {batch.micro_step} {batch.content_hash} {time.time_ns() // 10**6}")

    def record_jump(self, start: int, end: int) -> None:
        """Record that steps `start:end` were skipped on purpose."""
        if start < end:
            self._append(f"jump {start} {end}")

    def _append(self, text: str) -> None:
        line = f"{text}\n".encode()
        with explaining("write the trace in", self.folder):
            if (descriptor := self._descriptors.get(os.getpid())) is None:
                stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
                path = self.folder / f"rank-{self._attempt.rank:05}-{stamp}-{uuid4().hex[:8]}{SUFFIX}"
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
                weakref.finalize(self, os.close, descriptor)
                self._descriptors = {os.getpid(): descriptor}
                line = msgspec.json.encode(self._attempt) + b"\n" + line
            # The write is unbuffered, so the line survives if the process is killed.
            if os.write(descriptor, line) < len(line):
                raise PlanfeedError(f"Cannot write the trace in {self.folder}: the disk is full.")


def content_hash(arrays: Mapping[str, Any], layout: Layout) -> str:
    """Hash a batch's arrays, for its line in a trace.

    The numbers of sources and shards are left out, since a later plan of the same run may list others first.
    """
    fields = [field.name for field in layout.fields]  # A field may have the name of an output.
    state = xxhash.xxh3_64()
    for name, value in arrays.items():
        if name == "source_id" or (name == "slice_source" and name not in fields):
            continue
        hashed = value[:, RECORD] if name == "record_ids" and name not in fields else value
        state.update(np.ascontiguousarray(hashed).view(np.uint8).data)
    return state.hexdigest()


def describe_attempt(
    manifest: Manifest,
    topology: Topology,
    micro_batch_size: int | None,
    outputs: tuple[str, ...],
    options: BatchOptions,
) -> Attempt:
    """Make a trace's header: all that `planfeed verify` needs to build the same batches again."""
    return Attempt(
        fingerprint=manifest.fingerprint,
        deal=manifest.row_order_digest,
        rank=topology.rank,
        ranks=len(topology.rank_list),
        data_rank=topology.data_rank,
        data_parallel_size=topology.data_parallel_size,
        micro_batch_size=micro_batch_size and int(micro_batch_size),
        outputs=list(outputs),
        **options.as_arguments(),
    )
