"""The tokenizer, chat templates and `preprocess` functions of a config. Each is loaded only once."""

import json
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from planfeed.formats.errors import explaining
from planfeed.formats.storage.locations import Location, is_file, location
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer
from planfeed.planner.chat.template import ChatTemplate
from planfeed.planner.chat.template_files import choose_templates
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.run import Config
from planfeed.planner.ingest.preprocess.function import Preprocess, load_preprocess
from planfeed.planner.tokenizer.load import Tokenizer, load_tokenizer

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
    tokenizer = None
    if config.tokenizer:
        tokenizer = load_tokenizer(config.tokenizer, base, config.storage, config.tokenizer_revision)
    names = {each.chat_template for source in config.sources.values() for each in source.inputs}
    files = {name: _template_file(location(name, base, config.storage)) for name in names if name}
    return Resources(tokenizer, base, files)


def _template_file(path: Location) -> tuple[str, bytes | None]:
    with explaining("read the chat template", path):
        return str(path), path.read_bytes() if is_file(path) else None
