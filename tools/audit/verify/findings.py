"""What `verify` finds."""

from dataclasses import dataclass
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.tools.audit.runs import Runs, runs_of

_MOST_LISTED = 12  # ranges in one message


@dataclass(frozen=True)
class Finding:
    """A fault, or else a note. docs/audit.md lists the kinds that a trace can give."""

    kind: str
    message: str
    is_fault: bool = True
    ranges: Runs = ()  # of the steps or ranks that it is about

    @classmethod
    def about(cls, kind: str, mask: Array, before: str, after: str, *, is_fault: bool = True) -> "Finding":
        """A finding whose message lists the numbers at which `mask` is true, between two texts."""
        runs = runs_of(mask)
        listed = ", ".join(
            f"{start}" if end == start + 1 else f"{start} to {end - 1}" for start, end in runs[:_MOST_LISTED]
        )
        more = " and more" if len(runs) > _MOST_LISTED else ""
        return cls(kind, before + listed + more + after, is_fault, runs)

    def as_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": self.message, "ranges": self.ranges}


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    checked: list[str]  # what was looked at, in words

    @property
    def faults(self) -> list[Finding]:
        return [each for each in self.findings if each.is_fault]

    def as_json(self) -> dict[str, Any]:
        notes = [each.as_json() for each in self.findings if not each.is_fault]
        return {"ok": not self.faults, "faults": [each.as_json() for each in self.faults], "notes": notes}
