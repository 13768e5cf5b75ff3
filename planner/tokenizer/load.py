"""Tokenizers, under tokenizers 0.x and 1.x; and `bytes`."""

import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.settings import Storage
from planfeed.planner.chat.chat_tokenizer import (
    ChatTokenizer,
    Encode,
    byte_chat_tokenizer,
    make_chat_tokenizer,
)
from planfeed.planner.chat.template_files import templates_in
from planfeed.planner.tokenizer.files import MAIN, SETTINGS, TokenizerFiles, read_tokenizer
from planfeed.planner.tokenizer.long_texts import Cost, within_memory

_IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")  # 1.x
_JOINED = 64  # encodings, whose ids are copied at once
_USUAL_EOS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"}

_EncodeBatch = Callable[[list[str], bool], list[Any]]  # of texts, and whether to add special tokens


class TokenizerFacts(msgspec.Struct, frozen=True):
    """All that the steps after ingest need of a tokenizer."""

    digest: str
    revision: str | None  # the hub's commit
    pad: int | None
    eos: int | None


@dataclass(frozen=True)
class Tokenizer:
    digest: str  # of all that decides the ids
    # The lengths of some texts and their ids, end to end. Text that spells a special token stays text.
    encode: Encode
    load_chat_tokenizer: Callable[[], ChatTokenizer]
    bos: tuple[int, ...]  # what the tokenizer itself puts before a text
    named_bos: int | None
    eos: int | None
    pad: int | None
    after: tuple[int, ...] = ()  # what the tokenizer itself puts after a text
    files: TokenizerFiles | None = None
    unknown: int | None = None  # what text becomes that it cannot spell

    @property
    def facts(self) -> TokenizerFacts:
        return TokenizerFacts(self.digest, self.files.revision if self.files else None, self.pad, self.eos)

    def load_decoder(self) -> Callable[[list[int]], str]:
        if self.files is None:
            return _decode_bytes
        loaded = tokenizers.Tokenizer.from_str(json.dumps(_read_json(self.files, MAIN)))
        return partial((loaded.compile() if _IS_COMPILED else loaded).decode, skip_special_tokens=False)


def load_tokenizer(name: str, base: Path, storage: Storage, revision: str | None = None) -> Tokenizer:
    return make_tokenizer(read_tokenizer(name, base, storage, revision))


def make_tokenizer(files: TokenizerFiles | None) -> Tokenizer:
    """Without files, it is `bytes`."""
    if files is None:
        chat_tokenizer = partial(byte_chat_tokenizer, _encode_bytes)
        return Tokenizer("bytes", _encode_bytes, chat_tokenizer, bos=(), named_bos=None, eos=256, pad=None)
    file, spec = files.path, _read_json(files, MAIN)
    spec.update(truncation=None, padding=None)  # These would cut and pad in silence.
    if isinstance(spec.get("model"), dict) and spec["model"].get("dropout"):
        raise PlanfeedError(f"{file} sets BPE dropout, which makes its ids random. Set `dropout` to null.")
    try:
        encode_batch = _batch_encoder(json.dumps(_with_specials_unspellable(spec)), special_as_text=True)
        before, after = _added_around(encode_batch)
    except Exception as error:  # The library raises plain `Exception`.
        raise PlanfeedError(f"tokenizer: {file} is not a tokenizer that can be loaded: {error}") from error

    settings = {name: _read_json(files, name) for name in SETTINGS if name in files.contents}
    usual = [token["id"] for token in spec.get("added_tokens") or [] if token["content"] in _USUAL_EOS]
    guesses = [*after[-1:], *(usual if len(usual) == 1 else []), None]
    bos, eos, pad = (_named_token(role, [*settings.values()], spec) for role in ("bos", "eos", "pad"))
    eos = guesses[0] if eos is None else eos

    cost = _memory_cost(spec)
    text = json.dumps(spec)  # It is kept for long, and is far smaller so.

    def load_chat_tokenizer() -> ChatTokenizer:
        with_special = within_memory(partial(_encode, _batch_encoder(text, special_as_text=False)), cost)
        known = {"bos_token": before[0] if bos is None and len(before) == 1 else bos, "eos_token": eos}
        templates = templates_in(files.contents, files.path_of, settings.get(SETTINGS[0], {}))
        return make_chat_tokenizer(with_special, json.loads(text), templates, settings, known)

    encode = within_memory(partial(_encode, encode_batch), cost)
    model = spec["model"]
    unknown = _named_token(
        "unk", [{"unk_token": model.get("unk_token"), "unk_token_id": model.get("unk_id")}], spec
    )
    unknown = None if unknown in (bos, eos) else unknown  # Else those that are added would count.
    return Tokenizer(
        digest_of(spec), encode, load_chat_tokenizer, before, bos, eos, pad, after, files, unknown
    )


def _memory_cost(spec: dict[str, Any]) -> Cost:
    """A little above the peaks of BPE and Unigram models on English, on Chinese, and at a token a byte."""
    if not _IS_COMPILED:
        return Cost(per_byte=100, per_token=210)
    if "ByteLevel" in json.dumps(spec.get("pre_tokenizer")):
        return Cost(per_byte=12, per_token=28)
    return Cost(per_byte=50, per_token=55)


class _OneThreadACall:
    """Switches off the library's own threads, so that `workers` is the number of cores in use.

    The setting is the process's, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(_without_threads())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


one_thread_a_call = _OneThreadACall()


@contextmanager
def _without_threads() -> Iterator[None]:
    if _IS_COMPILED:
        threads = tokenizers.get_max_threads()
        tokenizers.set_max_threads(1)
        try:
            yield
        finally:
            tokenizers.set_max_threads(threads)
        return
    name = "TOKENIZERS_PARALLELISM"
    setting, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if setting is None else {name: setting})


def _with_specials_unspellable(spec: dict[str, Any]) -> dict[str, Any]:
    """Give special tokens names that no text holds, and keep their ids.

    The library can be told not to search a text for them, but a model that looks up whole pieces
    still finds them in its own vocabulary: T5 would turn the text "</s>" into EOS.
    """
    model, added = spec["model"], spec.get("added_tokens") or []
    if "merges" in model:  # BPE builds its tokens from characters.
        return spec
    names = {token["content"]: f"\ufdd0{digest_of(token)}" for token in added if token.get("special")}
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram
        model = model | {"vocab": [[names.get(piece, piece), score] for piece, score in vocabulary]}
    else:
        model = model | {"vocab": {names.get(word, word): number for word, number in vocabulary.items()}}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    added = [token | {"content": names.get(token["content"], token["content"])} for token in added]
    return spec | {"model": model, "added_tokens": added}


def _decode_bytes(ids: list[int]) -> str:
    pieces = (bytes([n]) if n < 256 else b"<eos>" if n == 256 else b"<%d>" % n for n in ids)
    return b"".join(pieces).decode(errors="replace")


def _encode_bytes(texts: list[str]) -> tuple[Array, Array]:
    encoded = [text.encode() for text in texts]
    return np.fromiter(map(len, encoded), np.int64, len(encoded)), np.frombuffer(b"".join(encoded), np.uint8)


def _encode(encode_batch: _EncodeBatch, texts: list[str]) -> tuple[Array, Array]:
    encodings = encode_batch(texts, False)
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    if not _IS_COMPILED:
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return lengths, np.fromiter(ids, np.int32, lengths.sum())
    # A few at a time stay in the processor's cache. `concatenate` would hand over the GIL for each one.
    tokens, done = np.empty(lengths.sum(), np.int32), 0
    for first in range(0, len(encodings), _JOINED):
        arrays: list[Any] = [np.from_dlpack(each.ids_dlpack) for each in encodings[first : first + _JOINED]]
        joined = np.frombuffer(b"".join(arrays), np.int64)
        tokens[done : done + len(joined)] = joined
        done += len(joined)
    return lengths, tokens


def _batch_encoder(spec: str, *, special_as_text: bool) -> _EncodeBatch:
    loaded = tokenizers.Tokenizer.from_str(spec)
    if _IS_COMPILED:
        encode = loaded.compile().encode_batch
        return lambda texts, add: encode(texts, add_special_tokens=add, encode_special_tokens=special_as_text)
    loaded.encode_special_tokens = special_as_text
    return lambda texts, add: loaded.encode_batch_fast(texts, add_special_tokens=add)


def _added_around(encode: _EncodeBatch) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after a text, found by trying it."""
    added = tuple(encode([""], True)[0].ids)
    if not added:
        return (), ()
    plain, whole = (tuple(encode(["a"], add)[0].ids) for add in (False, True))
    cuts = (cut for cut in range(len(added), -1, -1) if whole == added[:cut] + plain + added[cut:])
    cut = next(cuts, 0)
    return added[:cut], added[cut:]


def _named_token(role: str, settings: list[dict[str, Any]], spec: dict[str, Any]) -> int | None:
    """The id of the `eos`, `bos`, `pad` or `unk` token, from the first settings file that gives it."""
    vocabulary = spec["model"].get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
    for values in settings:
        token, number = values.get(f"{role}_token"), values.get(f"{role}_token_id")
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            number = added.get(token, vocabulary.get(token))
        if isinstance(number, list) and number:  # A model may stop at several.
            number = number[0]
        if isinstance(number, int) and number >= 0:
            return number
    return None


def _read_json(files: TokenizerFiles, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(files.contents[name])}
    except (ValueError, TypeError, RecursionError) as error:
        raise PlanfeedError(f"tokenizer: {files.path_of(name)} is not a JSON object: {error}.") from error
