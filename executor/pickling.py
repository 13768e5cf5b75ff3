"""A loader pickles as its arguments and its position, and a copy opens the plan again.

Pickles outlive releases. They name only the loader's class and `_from_saved`, so those names stay, and so
do the keys that `_save` writes.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from planfeed.executor import released_pickles
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Manifest

released_pickles.register_old_names()


class PicklesAsArguments:
    """Pickles through `_save` and `_restore`. Attributes that a user's subclass adds are pickled as usual."""

    _OWN_ATTRIBUTES: ClassVar[frozenset[str]]  # all that `_restore` sets

    def _save(self) -> dict[str, Any]:
        """Describe this loader in plain values."""
        raise NotImplementedError

    def _restore(self, saved: Mapping[str, Any]) -> None:
        """Set up a blank loader from what `_save` gave. A subclass's `__init__` is not called."""
        raise NotImplementedError

    @classmethod
    def _from_saved(cls, saved: Mapping[str, Any]) -> Self:
        loader = cls.__new__(cls)
        loader._restore(saved)
        return loader

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_saved, (self._save(),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._OWN_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if released_pickles.is_released(state):
            saved, state = released_pickles.convert(state)
            self._restore(saved)
        vars(self).update(state)


def mesh_arguments(topology: Mapping[str, Any]) -> dict[str, Any]:
    """The loader's arguments that give a `Topology` with these fields, whatever the launcher says."""
    mesh = SimpleNamespace(
        mesh_shape=topology["mesh_shape"],
        mesh_dim_names=topology["dim_names"],
        rank_list=topology["rank_list"],
    )
    return {"mesh": mesh, "rank": topology["rank"], "dp_dims": topology["dp_dims"]}


def refuse_if_replaced(manifest: Manifest, saved: Mapping[str, Any]) -> None:
    if digest_of(manifest.files) != saved["files_digest"]:
        path = saved["arguments"]["plan"]
        raise PlanfeedError(f"{path} was replaced by another plan after it was opened. Open it again.")
