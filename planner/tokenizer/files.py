"""Reads a tokenizer's files from the hub, a folder or a file. The bytes can be sent to a cluster."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.storage.locations import Location, is_missing_locally, location
from planfeed.formats.storage.settings import Storage
from planfeed.planner.chat.template_files import TEMPLATE_FILES
from planfeed.planner.discovery.hub import asking_hub, hub_client

MAIN = "tokenizer.json"
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")

_CONVERT = "Load it with transformers and call `save_pretrained`, which writes one."
# Vocabulary files that users may give by mistake, by their first bytes.
_OTHER_KINDS = {
    rb"[A-Za-z0-9+/=]+ 0\r?\n": "a tiktoken model",
    rb"\n.\n[\x01-\x08\x0b-\x1f]": "a SentencePiece model",
}


@dataclass(frozen=True)
class TokenizerFiles:
    path: str  # of the main file, for messages
    contents: Mapping[str, bytes]  # by name
    revision: str | None = None  # the hub's commit

    @property
    def digest(self) -> str:
        return digest_of({name: xxhash.xxh3_128_hexdigest(data) for name, data in self.contents.items()})

    def path_of(self, name: str) -> str:
        return self.path if name == MAIN else f"{self.path.rpartition('/')[0]}/{name}"


def read_tokenizer(name: str, base: Path, storage: Storage, revision: str | None) -> TokenizerFiles | None:
    """The files of the tokenizer `name`: a path relative to `base`, a URL or a hub name. `bytes` has none."""
    path = location(name, base, storage)
    is_on_hub = name != "bytes" and is_missing_locally(path)
    if revision is not None and not is_on_hub:
        raise PlanfeedError(f"tokenizer_revision: {name} is not from the hub, so it has none. Leave it out.")
    if name == "bytes":
        return None
    if is_on_hub:
        path = _download(name, revision, path)
        revision = path.name  # The hub's cache names a snapshot's folder for its commit.
    file = path if path.is_file() else path / MAIN
    if not file.is_file():
        raise PlanfeedError(f"tokenizer: {name} has no tokenizer.json. {_CONVERT}")
    contents = {}
    for key, each in tokenizer_paths(path).items():
        with explaining("read", each):
            contents[key] = each.read_bytes()
    for start, kind in _OTHER_KINDS.items():
        if re.match(start, contents[MAIN], re.DOTALL):
            raise PlanfeedError(f"tokenizer: {file} is {kind}, and a tokenizer.json is needed. {_CONVERT}")
    return TokenizerFiles(str(file), contents, revision)


def tokenizer_paths(path: Location) -> dict[str, Location]:
    """The files that the tokenizer at `path` has, by their usual names. `path` is its folder or main file."""
    file = path if path.is_file() else path / MAIN
    beside = {name: file.parent / name for name in (*SETTINGS, *_template_names(file.parent))}
    return {name: each for name, each in {MAIN: file, **beside}.items() if each.is_file()}


def _template_names(folder: Location) -> list[str]:
    """The names of a folder's template files. The default's comes first, whether or not it exists."""
    default, others = TEMPLATE_FILES
    inner = others.partition("/")[0]
    found: Iterable[Location] = (folder / inner).iterdir() if (folder / inner).is_dir() else []
    names = sorted(f"{inner}/{file.name}" for file in found)
    return [default, *(name for name in names if fnmatchcase(name, others))]


def _download(name: str, revision: str | None, as_path: Location) -> Path:
    """Fetch a tokenizer's files into the hub's cache. `as_path` is the local path that was tried first."""
    if unicodedata.normalize("NFKC", name).strip(". ").lower() == "bytes":
        raise PlanfeedError(f"tokenizer: {as_path} does not exist. Did you mean `bytes`, spelt just so?")
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise PlanfeedError(f"tokenizer: {as_path} does not exist.")
    from huggingface_hub.utils.tqdm import tqdm  # Slow to import, and often not needed.

    class NoBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    wanted = [MAIN, *SETTINGS, *TEMPLATE_FILES]
    with asking_hub(name, f"tokenizer: {as_path} does not exist"):
        folder = hub_client().snapshot_download(
            name, revision=revision, allow_patterns=wanted, tqdm_class=NoBar
        )
    return Path(folder)
