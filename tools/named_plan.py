"""Where a plan and its folders are, before any of them is opened."""

from dataclasses import dataclass
from typing import Any

from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.settings import Storage


@dataclass(frozen=True)
class NamedPlan:
    """A plan as its user named it. `store` and `data` are given only if those folders have moved."""

    folder: str
    store: str | None
    data: str | None
    storage: Storage

    def open(self) -> Plan:
        return Plan(self.folder, **self.keywords)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that `Plan` and `Loader` both take."""
        return {"store": self.store, "data": self.data, "storage": self.storage}
