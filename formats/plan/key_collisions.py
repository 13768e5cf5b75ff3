"""A guard for baked plans in which two data files have the same shard key.

Under `identity: index` a key covers only a file's size and index, so different files can share one. An
earlier planfeed baked the tokens of all such files from the first of them, their "stand-in". Its plans are
known by having no `baked.glimpse` in plan.json: a digest of a few pages of each such file.
"""

from functools import cached_property, partial

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import Memo
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import SHARD
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.locations import Location, read_range
from planfeed.formats.storage.retry import CorruptError

_SLICES_AT_ONCE = 1 << 20
_BYTES_AT_ONCE = 1 << 22


class KeyCollisionGuard:
    """Refuses the rows of a baked plan that hold another file's tokens. It is thread-safe."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._are_copies = Memo[bool]()

    def check(self, samples: Array) -> None:
        """Raise an error if any of these slices was baked from a stand-in that is not a true copy."""
        if not self._stand_ins:
            return
        for first in range(0, len(samples), _SLICES_AT_ONCE):
            used = np.unique(samples[first : first + _SLICES_AT_ONCE, SHARD]).tolist()
            for shard in sorted(self._stand_ins.keys() & used):
                self._check_shard(shard, self._stand_ins[shard])

    @cached_property
    def _stand_ins(self) -> dict[int, int]:
        """For each shard that was baked from another file, the shard of that file."""
        manifest = self._plan.manifest
        if not manifest.baked or manifest.baked.glimpse or manifest.unhashed_files < 2:
            return {}
        lines = self._plan.lines()
        firsts: dict[str, int] = {}
        found = {}
        for shard, line in enumerate(lines):
            first = firsts.setdefault(line.key, shard)
            if not line.hashed and line.payload != lines[first].payload:
                found[shard] = first
        return found

    def _check_shard(self, shard: int, stand_in: int) -> None:
        plan = self._plan
        if not self._are_copies.get(shard, partial(self._compare, shard, stand_in)):
            raise CorruptError(
                f"{plan.path} holds the tokens of {plan.shard(stand_in).file} in place of those of "
                f"{plan.shard(shard).file}: an earlier planfeed took them for one file, as they look alike "
                "under `identity: index`. Bake the plan again with --force. Steps that were trained from "
                "this one had the wrong tokens, unless those files are copies of each other."
            )

    def _compare(self, shard: int, stand_in: int) -> bool:
        """Whether both files are still there, and equal."""
        plan = self._plan
        try:
            size = int(plan.entries([shard])["size"][shard])
            return _are_equal(plan.checked_payload(shard), plan.checked_payload(stand_in), size)
        except PlanfeedError:
            return False


def _are_equal(one: Location, other: Location, size: int) -> bool:
    ranges = ((start, min(start + _BYTES_AT_ONCE, size)) for start in range(0, size, _BYTES_AT_ONCE))
    return all(read_range(one, *each) == read_range(other, *each) for each in ranges)
