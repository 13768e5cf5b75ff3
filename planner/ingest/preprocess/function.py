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
from planfeed.formats.readers.base import OPTIONAL, WHOLE_RECORD, Chunk, Faults, Records, Wanted
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.planner.ingest.preprocess.local_imports import (
    LocalModule,
    digest_of_modules,
    importing_afresh,
    local_imports,
)

_SAMPLE = 100  # good records in which columns are looked for
_MOST_TRIED = 10_000  # good and bad records, after which the search ends


@dataclass(frozen=True)
class Preprocess:
    function: Callable[[dict[str, Any]], Any]
    digest: str  # of the function's name, its module's whole text, and the local modules that it imports
    digest_without_imports: str  # the digest that shards of version 0.1.0 have

    def columns(self, chunks: Iterator[Chunk]) -> list[str] | None:
        """The column names in the first records that the function gives, or None if it gives none.

        The sample runs across chunks, because their size depends on the limits and a shard must not.
        """
        outcomes = (each for chunk in chunks for each in self._outcomes(chunk.decode()) if each is not None)
        given = (each for each in islice(outcomes, _MOST_TRIED) if not isinstance(each, str))
        return list(dict.fromkeys(name for each in islice(given, _SAMPLE) for name in _flat(each))) or None

    def apply(self, records: Records, wanted: Wanted) -> tuple[Records, list[int]]:
        """The mapped records, and the positions of those that the function leaves out.

        Those positions also have a fault, so that the encoders give them no tokens.
        """
        faults: Faults = {}
        columns: dict[str, list[Any]] = {name: [None] * records.count for name in wanted}
        left_out = []
        for position, outcome in enumerate(self._outcomes(records)):
            if outcome is None:
                left_out.append(position)
            if outcome is None or isinstance(outcome, str):
                faults[position] = outcome or ""
                continue
            values = _flat(outcome)
            for name, column in columns.items():
                if name in values:
                    column[position] = (
                        values[name].tolist() if hasattr(values[name], "tolist") else values[name]
                    )
                elif wanted[name] not in OPTIONAL:
                    faults[position] = (
                        f"`preprocess` gave no column {name!r}, only {brief(list(outcome), 200)}"
                    )
        return Records(records.count, columns, faults, records.lines), left_out

    def _outcomes(self, records: Records) -> Iterator[Mapping[str, Any] | str | None]:
        """For each record: the new one, or why it is bad, or None if the function leaves it out."""
        faults = dict(records.faults)
        columns = {name: plain_values(column, name, faults) for name, column in records.columns.items()}
        for position in range(records.count):
            if position in faults:
                yield faults[position]
            else:
                record = {name: values[position] for name, values in columns.items()}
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
    module_path, _, function_name = name.rpartition(":")
    if not (module_path and function_name.isidentifier()):
        raise PlanfeedError(f"preprocess: {name!r} is not of the form `module:function`.")
    sys.path.insert(0, str(base))
    try:
        module, source, imports = _load(module_path, base)
    except (Exception, SystemExit) as error:  # The module's own code may raise anything.
        raise PlanfeedError(
            f"preprocess: cannot load {module_path}: {_described(error)}. Put the module beside the "
            "config, or on PYTHONPATH."
        ) from error
    finally:
        sys.path.remove(str(base))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if function_name not in functions:
        raise PlanfeedError(
            f"preprocess: {module_path} has no function {function_name!r}. "
            + choices(function_name, functions)
        )
    without_imports = digest_of(function_name, source)
    return Preprocess(
        functions[function_name],
        digest_of(without_imports, imports) if imports else without_imports,
        without_imports,
    )


def file_beside(module_path: str, base: Path) -> Path:
    """The path that a module has if it lies beside the config."""
    if module_path.endswith(".py"):
        return base / module_path
    stem = base / module_path.replace(".", "/")
    file, package = Path(f"{stem}.py"), stem / "__init__.py"
    return package if os.path.isfile(package) and not os.path.isfile(file) else file


def digest_of_imports(module_path: str, base: Path) -> str | None:
    """The digest of the local modules that a module beside the config imports, or None. Nothing is run."""
    path = file_beside(module_path, base)
    if not os.path.isfile(path):
        return None
    module = LocalModule(path, path.read_bytes())
    return digest_of_modules(local_imports(_module_name(module_path), module, base))


def _module_name(module_path: str) -> str:
    return module_path.removesuffix(".py").replace("/", ".")


def _load(module_path: str, base: Path) -> tuple[ModuleType, str, str | None]:
    """The module, its text, and the digest of its local imports if it has any.

    This runs the very text that goes into the key. An imported module or its bytecode may be older.
    """
    if module_path == "__main__":  # Running it again would plan again.
        source = inspect.getsource(sys.modules[module_path])
        imports = local_imports(module_path, LocalModule(Path(), source.encode()), base)
        return sys.modules[module_path], source, digest_of_modules(imports)
    importlib.invalidate_caches()
    beside = file_beside(module_path, base)
    if module_path.endswith(".py") or beside.is_file():
        spec = importlib.util.spec_from_file_location(_module_name(module_path), beside)
    else:
        spec = importlib.util.find_spec(module_path)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise ModuleNotFoundError("there is no such Python file")
    assert spec.origin
    file = LocalModule(Path(spec.origin), Path(spec.origin).read_bytes())
    source = importlib.util.decode_source(file.source)
    imports = local_imports(spec.name, file, base)
    module = importlib.util.module_from_spec(spec)
    callers_copy = sys.modules.get(spec.name)
    sys.modules[spec.name] = module  # Dataclasses look for it there, and so does a package's `from . import`.
    try:
        with importing_afresh(imports):
            exec(compile(source, spec.origin, "exec"), vars(module))
    finally:
        del sys.modules[spec.name]
        if callers_copy:
            sys.modules[spec.name] = callers_copy
    return module, source, digest_of_modules(imports)


def _described(error: BaseException) -> str:
    """An exception, with the first line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    users_frames = [
        frame for frame in frames if frame.filename != __file__ and not frame.filename.startswith("<")
    ]
    location = (
        f" ({Path(users_frames[0].filename).name}, line {users_frames[0].lineno})" if users_frames else ""
    )
    return f"{type(error).__name__}: {error}{location}"
