"""Megatron's global batch sizes and the length of its run, as stages."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from math import ceil
from typing import Any

from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.schema import Count, Number, Size
from planfeed.tools.importers.their_settings import REQUIRED, Theirs
from planfeed.tools.importers.translation import Translation

RAMP = "--rampup-batch-size"
SCHEDULE = "--step-batch-size-schedule"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = r"(\d+\.?\d*(?:E\+?\d\d?)?)([KMBT]?)"

# A batch size, and the count of samples at which the next size takes over.
_Phase = tuple[int, Fraction]


def batch_sizes(
    out: Translation, theirs: Theirs, seq_len: int, default: int | None, steps: int | None
) -> tuple[int, list[dict[str, int]]]:
    """The final global batch size, and the stages: one for each earlier size, and one for the rest."""
    if SCHEDULE in theirs:
        for flag in filter(theirs.__contains__, ("--global-batch-size", RAMP)):
            theirs.skip(flag)
            out.note(flag, f"{SCHEDULE} replaces it.")
        size, phases = _schedule(theirs, seq_len)
    else:
        size = theirs.take("--global-batch-size", Size, default or REQUIRED)
        phases = _ramp(theirs, size) if RAMP in theirs else []
    if phases:
        flag = SCHEDULE if SCHEDULE in theirs else RAMP
        out.note(flag, "It does not count steps, so each batch size is written as a stage.")
    return size, _stages(out, theirs, size, phases, steps)


def words_of(theirs: Theirs, flag: str) -> list[Any]:
    """A flag's values, which YAML may give as one string."""
    value = theirs.take(flag, Any, [])
    return value if isinstance(value, list) else str(value).split()


def _ramp(theirs: Theirs, size: int) -> list[_Phase]:
    start, increment, samples = Theirs({RAMP: words_of(theirs, RAMP)}).take(RAMP, tuple[Size, Size, Number])
    if start > size or (size - start) % increment:
        raise theirs.error(RAMP, f"steps of {increment} from {start} do not arrive at {size}.")
    sizes = range(start, size, increment)
    return [(each, Fraction(number * samples, len(sizes))) for number, each in enumerate(sizes, 1)]


def _schedule(theirs: Theirs, seq_len: int) -> tuple[int, list[_Phase]]:
    """The final size and the earlier phases of a schedule, whose thresholds are in tokens."""
    expected = "expected TOKENS:SIZE for each batch size, starting with 0, as in 0:256 1B:512."
    entries = []
    for word in " ".join(map(str, words_of(theirs, SCHEDULE))).upper().replace(",", " ").split():
        if not (match := re.fullmatch(f"{_AMOUNT}:{_AMOUNT}", word)):
            raise theirs.error(SCHEDULE, expected)
        tokens, size = (int(Decimal(match[at]) * _UNITS[match[at + 1]]) for at in (1, 3))
        entries.append((tokens // seq_len, size))
    entries.sort()
    if not entries or entries[0][0] or not all(size for _, size in entries):
        raise theirs.error(SCHEDULE, expected)
    starts, sizes = zip(*entries, strict=True)
    return sizes[-1], list(zip(sizes[:-1], map(Fraction, starts[1:]), strict=True))


def _stages(
    out: Translation, theirs: Theirs, size: int, phases: Sequence[_Phase], steps: int | None
) -> list[dict[str, int]]:
    if steps:
        for flag in filter(theirs.__contains__, ("--train-iters", "--train-samples")):
            theirs.skip(flag)
            out.note(flag, "--steps replaces it.")
    steps = steps or theirs.take("--train-iters", Count)
    samples = 0 if steps else theirs.take("--train-samples", Count)
    if not steps and not samples:
        raise PlanfeedError("Neither --train-iters nor --train-samples gives the run an end. Give --steps N.")
    taken = 0  # steps
    consumed = 0  # samples

    def steps_left(batch_size: int, *, is_final: bool) -> int:
        if steps:
            return steps - taken
        if SCHEDULE in theirs:  # Megatron goes on until it has all the samples.
            return ceil(Fraction(samples - consumed, batch_size))
        # It takes each step of a ramp that starts within the samples, and each later one that ends there.
        return int((samples - consumed) // batch_size + (not is_final))

    stages = []
    for batch_size, until in phases:
        count = min(ceil((until - consumed) / batch_size), steps_left(batch_size, is_final=False))
        if count > 0:
            stages.append({"steps": count, "global_batch_size": batch_size})
            taken += count
            consumed += count * batch_size
    rest = steps_left(size, is_final=True)
    return [*stages, {"steps": rest}] if rest > 0 or not stages else stages
