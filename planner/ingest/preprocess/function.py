"""The user's own function, which maps each record before it is read. Only a config can name one."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, brief, choices
from planfeed.formats.readers.base import WHOLE_RECORD, Chunk, Faults, Records, Wanted
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.planner.ingest.preprocess.local_imports import (
    digest_of_modules,
    importing_afresh,
    local_imports,
)

# Columns are looked for in the first records that the function gives, unless it fails too often before.
_SAMPLE, _MOST_TRIED = 100, 10_000


@dataclass(frozen=True)
class Preprocess:
    function: Callable[[dict[str, Any]], Any]
    digest: str  # of the function's name, its module's whole text, and the local modules that it imports
    digest_without_imports: str  # what stands in its place in the shards of the first release

    def columns(self, chunks: Iterator[Chunk]) -> list[str] | None:
        """The names in the first records that the function gives, or None if it gives none.

        The sample runs across chunks, because their size depends on the limits and a shard must not.
        """
        outcomes = (each for chunk in chunks for each in self._outcomes(chunk.decode()) if each is not None)
        given = (each for each in islice(outcomes, _MOST_TRIED) if not isinstance(each, str))
        return list(dict.fromkeys(name for each in islice(given, _SAMPLE) for name in _flat(each))) or None

    def apply(self, records: Records, wanted: Wanted) -> tuple[Records, list[int]]:
        """The new records, and the places of those that the function leaves out, which are among the bad."""
        faults: Faults = {}
        columns: dict[str, list[Any]] = {name: [None] * records.count for name in wanted}
        left_out = []
        for place, outcome in enumerate(self._outcomes(records)):
            if outcome is None:
                left_out.append(place)
            if outcome is None or isinstance(outcome, str):
                faults[place] = outcome or ""
                continue
            values = _flat(outcome)
            for name, column in columns.items():
                if name in values:
                    column[place] = values[name].tolist() if hasattr(values[name], "tolist") else values[name]
                elif wanted[name] != "optional":
                    faults[place] = f"`preprocess` gave no column {name!r}, only {brief(list(outcome), 200)}"
        return Records(records.count, columns, faults, records.lines), left_out

    def _outcomes(self, records: Records) -> Iterator[Mapping[str, Any] | str | None]:
        """For each record: the new one, or why it is bad, or None if the function leaves it out."""
        faults = dict(records.faults)
        columns = {name: plain_values(column, name, faults) for name, column in records.columns.items()}
        for place in range(records.count):
            if place in faults:
                yield faults[place]
            else:
                record = {name: values[place] for name, values in columns.items()}
                yield self._call(record.get(WHOLE_RECORD, record))

    def _call(self, record: dict[str, Any]) -> Mapping[str, Any] | str | None:
        try:
            mapped = self.function(record)
        except (Exception, SystemExit) as error:
            return f"`preprocess` raised {_described(error)}"
        if mapped is None or isinstance(mapped, Mapping):
            return mapped
        return f"`preprocess` returned {brief(mapped)}, not a dict or None"


def _flat(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record's values by name and by dotted path."""
    inner = {name: _flat(value) for name, value in record.items() if isinstance(value, Mapping)}
    paths = {f"{name}.{path}": value for name, values in inner.items() for path, value in values.items()}
    return paths | {str(name): value for name, value in record.items()}


def load_preprocess(name: str, base: Path) -> Preprocess:
    """`module:function` or `file.py:function`. Modules beside the config come first."""
    where, _, function_name = name.rpartition(":")
    if not (where and function_name.isidentifier()):
        raise PlanfeedError(f"preprocess: {name!r} is not of the form `module:function`.")
    sys.path.insert(0, str(base))
    try:
        module, source, imports = _load(where, base)
    except (Exception, SystemExit) as error:  # The module's own code may raise anything.
        raise PlanfeedError(
            f"preprocess: cannot load {where}: {_described(error)}. Put the module beside the config, "
            "or on PYTHONPATH."
        ) from error
    finally:
        sys.path.remove(str(base))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if function_name not in functions:
        raise PlanfeedError(
            f"preprocess: {where} has no function {function_name!r}. {choices(function_name, functions)}"
        )
    alone = digest_of(function_name, source)
    return Preprocess(functions[function_name], digest_of(alone, imports) if imports else alone, alone)


def file_beside(where: str, base: Path) -> Path:
    """Where a module is if it lies beside the config."""
    return base / (where if where.endswith(".py") else where.replace(".", "/") + ".py")


def digest_of_imports(where: str, base: Path) -> str | None:
    """Of the local modules that a module beside the config imports, if there are any. Nothing is run."""
    path = file_beside(where, base)
    imports = local_imports(_module_name(where), path.read_bytes(), base) if os.path.isfile(path) else {}
    return digest_of_modules(imports)


def _module_name(where: str) -> str:
    return where.removesuffix(".py").replace("/", ".")


def _load(where: str, base: Path) -> tuple[ModuleType, str, str | None]:
    """The module, its text, and the digest of its local imports if it has any.

    This runs the very text that goes into the key. An imported module or its bytecode may be older.
    """
    if where == "__main__":  # Running it again would plan again.
        source = inspect.getsource(sys.modules[where])
        imports = local_imports(where, source, base)
        return sys.modules[where], source, digest_of_modules(imports)
    importlib.invalidate_caches()
    beside = file_beside(where, base)
    if where.endswith(".py") or beside.is_file():
        spec = importlib.util.spec_from_file_location(_module_name(where), beside)
    else:
        spec = importlib.util.find_spec(where)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise ModuleNotFoundError("there is no such Python file")
    assert spec.origin
    source = importlib.util.decode_source(Path(spec.origin).read_bytes())
    imports = local_imports(spec.name, source, base)
    module = importlib.util.module_from_spec(spec)
    is_new = sys.modules.setdefault(spec.name, module) is module  # Dataclasses look for it there.
    try:
        with importing_afresh(imports):
            exec(compile(source, spec.origin, "exec"), vars(module))
    finally:
        if is_new:
            del sys.modules[spec.name]
    return module, source, digest_of_modules(imports)


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename != __file__ and not frame.filename.startswith("<")]
    place = f" ({Path(own[0].filename).name}, line {own[0].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
