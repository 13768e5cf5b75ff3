"""The tokenizer, chat templates and `preprocess` functions of a config. Each is loaded only once."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.shards.store import Store, memo_name, tokenizer_name
from planfeed.formats.storage.locations import Location, is_file, location
from planfeed.formats.storage.remote import Remote
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer
from planfeed.planner.chat.template import ChatTemplate
from planfeed.planner.chat.template_files import choose_templates
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.ingest.file_access import stamp_of
from planfeed.planner.ingest.preprocess.function import Preprocess, load_preprocess
from planfeed.planner.tokenizer.files import MAIN, TokenizerFiles, tokenizer_paths
from planfeed.planner.tokenizer.load import Tokenizer, load_tokenizer, make_tokenizer

T = TypeVar("T")


class Resources:
    def __init__(
        self, tokenizer: Tokenizer | None, base: Path, template_files: Mapping[str, tuple[str, bytes | None]]
    ) -> None:
        """`template_files` maps each `chat_template` to its path and bytes, or None if it names no file."""
        self.tokenizer = tokenizer
        self.base = base
        self.template_files = template_files
        self._loaded: dict[str, Any] = {}
        self._lock = threading.Lock()

    def chat_tokenizer(self) -> ChatTokenizer:
        assert self.tokenizer
        return self._once(["chat_tokenizer"], self.tokenizer.load_chat_tokenizer)

    def has_template(self, settings: Input) -> bool:
        """Whether the input names a chat template, or the tokenizer has one."""
        return bool(settings.chat_template or (self.tokenizer and self.chat_tokenizer().templates))

    def template(self, settings: Input) -> ChatTemplate:
        asked = settings.chat_template
        chat_tokenizer = self.chat_tokenizer()

        def load() -> ChatTemplate:
            file = self.template_files[asked] if asked else ("", None)
            sources = choose_templates(asked, file, chat_tokenizer.templates)
            name = f"the chat template {asked}" if asked else "the tokenizer's chat template"
            return ChatTemplate(name, sources, {**chat_tokenizer.names, **settings.template_kwargs})

        return self._once(["template", asked, settings.template_kwargs], load)

    def preprocess(self, settings: Input) -> Preprocess | None:
        if (name := settings.preprocess) is None:
            return None
        return self._once(["preprocess", name], lambda: load_preprocess(name, self.base))

    def _once(self, key: list[Any], load: Callable[[], T]) -> T:
        with self._lock:
            name = json.dumps(key)
            if name not in self._loaded:
                self._loaded[name] = load()
            return cast(T, self._loaded[name])


def load_resources(config: Config, base: Path) -> Resources:
    tokenizer = _load_or_recall_tokenizer(config.tokenizer, config, base) if config.tokenizer else None
    names = {each.chat_template for source in config.sources.values() for each in source.inputs}
    files = {name: _template_file(location(name, base, config.storage)) for name in names if name}
    return Resources(tokenizer, base, files)


def _load_or_recall_tokenizer(name: str, config: Config, base: Path) -> Tokenizer:
    """The tokenizer. If its local files cannot be read, but keep their sizes and times, the store's copy."""
    path = location(name, base, config.storage)
    if name == "bytes" or config.tokenizer_revision or isinstance(path, Remote) or not os.path.exists(path):
        return load_tokenizer(name, base, config.storage, config.tokenizer_revision)
    store = Store(location(config.store, base, config.storage))
    with explaining("read", path):
        question = ["tokenizer", list(map(stamp_of, tokenizer_paths(path).values()))]
    store.use([memo_name(question)])
    try:
        tokenizer = load_tokenizer(name, base, config.storage)
    except PlanfeedError as error:
        return _recall_tokenizer(store, question, error)
    assert tokenizer.files
    # The store has the main file under the digest. The memo has the others as Latin-1, which fits any bytes.
    others = {key: data.decode("latin-1") for key, data in tokenizer.files.contents.items() if key != MAIN}
    store.recall(question, lambda: [tokenizer.digest, others])
    return tokenizer


def _recall_tokenizer(store: Store, question: object, error: PlanfeedError) -> Tokenizer:
    """The tokenizer that the store remembers. If it has none, raise `error`."""

    def give_up() -> NoReturn:
        raise error

    memo: tuple[str, dict[str, str]] = store.recall(question, give_up)
    digest, others = memo
    main = store.root / tokenizer_name(digest) / MAIN
    if not main.is_file():
        raise error
    contents = {key: text.encode("latin-1") for key, text in others.items()}
    with explaining("read", main):
        tokenizer = make_tokenizer(TokenizerFiles(str(main), {MAIN: main.read_bytes(), **contents}))
    if tokenizer.digest != digest:
        raise error
    return tokenizer


def _template_file(path: Location) -> tuple[str, bytes | None]:
    with explaining("read the chat template", path):
        return str(path), path.read_bytes() if is_file(path) else None
