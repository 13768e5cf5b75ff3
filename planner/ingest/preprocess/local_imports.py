"""The modules that a `preprocess` module imports from the config's folder. Their text decides its shards too.

They are found by reading, not by running, so that a lock can be checked without the user's code.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.names import parents_of
from planfeed.formats.errors import explaining


@dataclass(frozen=True)
class LocalModule:
    path: Path
    source: bytes


_last_seen: dict[str, LocalModule] = {}  # each module as this process last loaded it, to notice an edit


def local_imports(name: str, module: LocalModule, base: Path) -> dict[str, LocalModule]:
    """The modules in `base` that the module `name` imports, directly or through each other."""
    found: dict[str, LocalModule] = {}
    waiting = list(_imported_names(name, module))
    while waiting:
        wanted = waiting.pop()
        if wanted != name and wanted not in found and (path := _file_of(wanted, base)):
            with explaining("read", path):
                found[wanted] = LocalModule(path, path.read_bytes())
            waiting += _imported_names(wanted, found[wanted])
    return found


def digest_of_modules(modules: Mapping[str, LocalModule]) -> str | None:
    """A digest of the modules' text, or None if there are none. Line ends, which git changes, are ignored."""
    texts = {name: each.source.replace(b"\r\n", b"\n").hex() for name, each in modules.items()}
    return digest_of(texts) if texts else None


def _file_of(name: str, base: Path) -> Path | None:
    stem = base.joinpath(*name.split("."))
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def _imported_names(importer: str, module: LocalModule) -> Iterator[str]:
    """Every imported name that may be a module, with the packages above it."""
    is_package = module.path.name == "__init__.py"
    package = importer.removesuffix(".__init__") if is_package else importer.rpartition(".")[0]
    try:
        tree = ast.parse(module.source)
    except (SyntaxError, ValueError):  # Importing it reports that.
        return
    for node in ast.walk(tree):
        for name in _names_in(node):
            with suppress(ImportError):  # A relative name that leaves its package.
                yield from _with_parents(importlib.util.resolve_name(name, package))


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in names]
        case ast.Call(
            ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
            [ast.Constant(str(name)), *_],
        ):
            return [name]
    return []


def _with_parents(name: str) -> list[str]:
    return [*parents_of(name, "."), name]


@contextmanager
def importing_afresh(modules: Mapping[str, LocalModule]) -> Iterator[None]:
    """Make imports of these modules run the given text, and not an older imported copy or its bytecode.

    Copies that were imported before are put back afterwards, since the calling program's objects refer to
    them. If a module was edited, the new copies stay, because `preprocess` may import one while it runs.
    """
    names = {each for name in modules for each in _with_parents(name) if _is_replaced(each, modules)}
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    is_edited = any(_last_seen.get(name, each) != each for name, each in modules.items())
    _last_seen.update(modules)
    finder = _Finder(modules)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if before and not is_edited:
            for name in names:
                sys.modules.pop(name, None)
            sys.modules.update(before)


def _is_replaced(name: str, modules: Mapping[str, LocalModule]) -> bool:
    """Whether an imported module must be set aside.

    A namespace package must be too, because it holds on to the modules that were imported from it.
    """
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return name in modules or getattr(sys.modules.get(name), "__file__", None) is None


@dataclass(eq=False)
class _Finder:
    modules: Mapping[str, LocalModule]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module := self.modules.get(name)) is None or name in sys.builtin_module_names:
            return None
        return importlib.util.spec_from_file_location(name, module.path, loader=_Loader(name, module))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: LocalModule) -> None:
        super().__init__(name, str(module.path))
        self._source = module.source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec")
