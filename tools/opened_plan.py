"""`open_plan`: the audits in Python. It checks arguments, and turns streamed answers into plain values."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from planfeed.formats.common.values import whole_number
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.plan.directory import read_manifest
from planfeed.formats.storage.locations import PathLike, check_path, location
from planfeed.formats.storage.retry import CorruptError
from planfeed.formats.storage.settings import Storage, storage_from
from planfeed.tools.audit.diff import diff
from planfeed.tools.audit.export import slices_table
from planfeed.tools.audit.info import info
from planfeed.tools.audit.locate.answer import locate
from planfeed.tools.audit.show import show
from planfeed.tools.audit.verify.checks import verify
from planfeed.tools.named_plan import NamedPlan, check_job_mesh


def open_plan(
    path: PathLike,
    *,
    store: PathLike | None = None,
    data: PathLike | None = None,
    storage: Mapping[str, Any] | None = None,
) -> "OpenedPlan":
    """Open a plan for audits. `store`, `data` and `storage` are as for `Loader`."""
    check_path("path", path)
    for name, folder in [("store", store), ("data", data)]:
        if folder is not None:
            check_path(name, folder)
    named = NamedPlan(path, store, data, storage_from(storage))
    with suppress(CorruptError):  # A damaged plan opens, so that `verify` can report the damage.
        read_manifest(path, named.storage)
    return OpenedPlan(named)


class OpenedPlan:
    """What `open_plan` returns. It holds no file open: each method reads the plan's folder afresh.

    Every method but `slices` returns what the command of its name prints with `--json`.
    """

    def __init__(self, named: NamedPlan) -> None:
        self._as_given = named
        self._absolute = named.absolute()
        self._working_folder = Path.cwd()

    def __repr__(self) -> str:
        return f"<OpenedPlan {self._absolute.folder}>"

    def info(self) -> dict[str, Any]:
        """The plan's steps, stages, settings and token account."""
        return _as_plain(info(self._named.open().manifest))

    def slices(
        self,
        *,
        steps: int | Iterable[int] | None = None,
        rank: int | None = None,
        mesh: Mapping[str, int] | None = None,
        columns: str | Iterable[str] | None = None,
    ) -> pa.Table:
        """A line for each slice, in the order of training, with the columns of `planfeed export`.

        `columns` names the stored columns to give, and the default is all.
        """
        names = None if columns is None else _one_or_several(columns)
        if not all(isinstance(each, str) for each in names or ()):
            raise PlanfeedError(f"columns must be a name or a list of names, not {brief(columns)}.")
        return slices_table(
            self._named.open(),
            steps=_step_ranges(steps),
            rank=_number("rank", rank),
            mesh=_mesh(mesh),
            columns=names,
        )

    def show(
        self,
        step: int,
        *,
        rank: int | None = None,
        mesh: Mapping[str, int] | None = None,
        tokenizer: PathLike | None = None,
    ) -> dict[str, Any]:
        """A step's rows, with the origin, tokens and text of each slice."""
        shown = show(
            self._named,
            whole_number("step", step, least=0),
            rank=_number("rank", rank),
            mesh=_mesh(mesh),
            tokenizer=_path_text("tokenizer", tokenizer),
        )
        return _as_plain(shown)

    def locate(
        self,
        *,
        file: PathLike | None = None,
        record: int | None = None,
        text: str | Iterable[str] | None = None,
        queries: PathLike | None = None,
        column: str | None = None,
        ngram: int | None = None,
        where: str | None = None,
        limit: int | None = None,
        output: PathLike | None = None,
        force: bool = False,
        mesh: Mapping[str, int] | None = None,
        tokenizer: PathLike | None = None,
    ) -> dict[str, Any]:
        """Where a file, a text or the records that pass a condition are trained on, or why they are not."""
        is_search = text is not None or queries is not None
        is_file = file is not None
        is_misplaced = (record is not None and not is_file) or (ngram is not None and not is_search)
        if (is_search and is_file) or is_misplaced or not (is_search or is_file or where is not None):
            raise PlanfeedError(
                "Give file=, perhaps with record=; or text= or queries=, perhaps with ngram=; or where=, "
                "alone or with those."
            )
        if not isinstance(where, str | None):
            raise PlanfeedError(f"where must be a condition in a string, not {brief(where)}.")
        most = _number("limit", limit)
        if column is not None and (queries is None or not isinstance(column, str)):
            raise PlanfeedError(f"column={brief(column)} must be the name of a column of a queries= file.")
        with locate(
            self._named,
            file=_path_text("file", file),
            record=_number("record", record),
            texts=None if text is None else _texts(text),
            queries=None if queries is None else _local_path("queries", queries),
            column=column,
            ngram=_number("ngram", ngram, least=1),
            where=where,
            output=_path_text("output", output),
            force=force,
            mesh=_mesh(mesh),
            tokenizer=_path_text("tokenizer", tokenizer),
        ) as answer:
            return _as_plain(answer.as_json(most))

    def diff(self, other: "PathLike | OpenedPlan") -> dict[str, Any]:
        """The first step at which two plans differ, and why. A path is opened with this plan's `storage`."""
        return _as_plain(diff(self._named.open(), self._named_other("other", other).open()))

    def verify(
        self,
        *,
        deep: bool = False,
        trace: PathLike | None = None,
        earlier: "PathLike | OpenedPlan | Iterable[PathLike | OpenedPlan]" = (),
    ) -> dict[str, Any]:
        """Check the plan for damage, and a run against it. Faults are returned, not raised: look at `ok`."""
        if not isinstance(deep, bool):
            raise PlanfeedError(f"deep must be True or False, not {brief(deep)}.")
        others = [self._named_other("earlier", each) for each in _one_or_several(earlier)]
        if others and trace is None:
            raise PlanfeedError("earlier= goes with trace=.")
        folder = None if trace is None else _local_path("trace", trace)
        return _as_plain(verify(self._named, deep=deep, trace=folder, earlier=others).as_json())

    @property
    def _named(self) -> NamedPlan:
        """Messages spell paths as they were given, for as long as those still lead to the same folders."""
        return self._as_given if Path.cwd() == self._working_folder else self._absolute

    def _named_other(self, argument: str, other: "PathLike | OpenedPlan") -> NamedPlan:
        if isinstance(other, OpenedPlan):
            return other._named
        check_path(argument, other)
        return self._named.with_folder(other)


def _as_plain(answer: Mapping[str, Any]) -> dict[str, Any]:
    """An answer as JSON holds it. Its tuples become lists, and so do its iterators, in their order."""
    return dict(json.loads(json.dumps(answer, default=list)))


def _one_or_several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _number(argument: str, value: int | None, least: int = 0) -> int | None:
    return None if value is None else whole_number(argument, value, least=least)


def _step_ranges(steps: int | Iterable[int] | None) -> list[range] | None:
    """Step numbers as sorted ranges, so that neighbouring steps are read together."""
    if steps is None:
        return None
    if isinstance(steps, range) and steps.step == 1 and steps.start >= 0:
        return [steps] if steps else []
    ranges: list[range] = []
    for step in sorted({whole_number("Each of steps", each, least=0) for each in _one_or_several(steps)}):
        start = ranges.pop().start if ranges and ranges[-1].stop == step else step
        ranges.append(range(start, step + 1))
    return ranges


def _texts(text: str | Iterable[str]) -> list[str]:
    texts = _one_or_several(text)
    if not all(isinstance(each, str) for each in texts):
        raise PlanfeedError(
            f"text must be a string or a list of strings, not {brief(text)}. Give token ids in a file, "
            "as queries=."
        )
    return texts


def _mesh(mesh: Mapping[str, int] | None) -> dict[str, int] | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mapping) or not mesh:
        raise PlanfeedError(f"mesh must be a dict such as {{'dp': 8, 'tp': 2}}, not {brief(mesh)}.")
    sizes = {name: whole_number(f"mesh[{name!r}]", size, least=1) for name, size in mesh.items()}
    try:
        check_job_mesh(sizes)
    except PlanfeedError as error:
        raise PlanfeedError(f"mesh: {error}") from None
    return sizes


def _path_text(argument: str, path: PathLike | None) -> str | None:
    if path is None:
        return None
    check_path(argument, path)
    if not os.fspath(path):  # as from a variable that is not set
        raise PlanfeedError(f"{argument} must be a path, and it is empty.")
    return os.fspath(path)


def _local_path(argument: str, path: PathLike) -> Path:
    """A file or a folder that cannot be at a URL."""
    _path_text(argument, path)
    found = location(path, Path(), Storage())
    if not isinstance(found, Path):
        raise PlanfeedError(f"{argument} must be a path on this machine, not a URL.")
    return found
