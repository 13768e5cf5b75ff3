"""What a user says about a plan before it is opened: where its folders are, and the mesh of its job."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.locations import PathLike, location
from planfeed.formats.storage.settings import Storage
from planfeed.formats.topology import DATA_DIMS


@dataclass(frozen=True)
class NamedPlan:
    """A plan as its user named it. `store` and `data` are given only if those folders have moved."""

    folder: PathLike
    store: PathLike | None
    data: PathLike | None
    storage: Storage

    def open(self) -> Plan:
        return Plan(self.folder, **self.keywords)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that `Plan` and `Loader` both take."""
        return {"store": self.store, "data": self.data, "storage": self.storage}

    def with_folder(self, folder: PathLike) -> Self:
        """Another plan, which shares this one's store, data and storage settings."""
        return replace(self, folder=folder)

    def absolute(self) -> Self:
        """The same plan, by paths that do not depend on the working folder."""

        def absolute(path: PathLike) -> PathLike:
            found = location(path, Path.cwd(), self.storage)
            return found if isinstance(found, Path) else path

        return replace(
            self,
            folder=absolute(self.folder),
            store=self.store and absolute(self.store),
            data=self.data and absolute(self.data),
        )


def check_job_mesh(mesh: dict[str, int]) -> None:
    """Refuse a mesh with no data dimension. Tools take no `dp_dims`, so it would pass for one data rank."""
    if math.prod(mesh.values()) > 1 and not mesh.keys() & DATA_DIMS:
        raise PlanfeedError(
            f"no dimension is named {' or '.join(DATA_DIMS)}. Give those that split the data such names, "
            "or add dp=1 if all ranks get the same rows."
        )
