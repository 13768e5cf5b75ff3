"""Builds a `Tokenizer` from a tokenizer.json, under tokenizers 0.x or 1.x, or the built-in `bytes`."""

import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tokenizers

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.settings import Storage
from planfeed.planner.chat.char_to_token import Encode
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer, byte_chat_tokenizer, make_chat_tokenizer
from planfeed.planner.chat.template_files import templates_in
from planfeed.planner.tokenizer.fast import FastTokenizer
from planfeed.planner.tokenizer.files import MAIN, SETTINGS, TokenizerFiles, read_tokenizer
from planfeed.planner.tokenizer.long_texts import Cost, within_memory
from planfeed.planner.tokenizer.settings import (
    LISTED_TOKENS,
    Json,
    changed_tokens,
    find_eos,
    heeded_settings,
    named_token,
    with_tokens,
)
from planfeed.planner.tokenizer.special_text import SpecialText

_IS_1X = hasattr(tokenizers.Tokenizer, "compile")
_ENCODINGS_PER_COPY = 64
_BYTES_EOS = 256  # of the tokenizer `bytes`, whose other ids are the bytes themselves

# Takes texts, and whether to add special tokens. Returns the library's encodings.
_EncodeBatch = Callable[[list[str], bool], list[Any]]


class TokenizerFacts(msgspec.Struct, frozen=True):
    """All that the steps after ingest need of a tokenizer."""

    digest: str
    revision: str | None  # the hub's commit
    pad: int | None
    eos: int | None


class Released(NamedTuple):
    """The ids that version 0.1.0 took from the first settings file to name them, which its shards record."""

    named_bos: int | None
    eos: int | None


@dataclass(frozen=True)
class Tokenizer:
    digest: str  # a hash of everything that decides the ids
    file_digest: str  # of tokenizer.json alone. It differs from `digest` only with `changed_tokens`.
    encode: Encode  # Text that spells a special token stays text.
    load_chat_tokenizer: Callable[[], ChatTokenizer]
    bos: tuple[int, ...]  # what the tokenizer itself puts before a text
    named_bos: int | None  # the BOS that its settings name, whether or not it adds one
    eos: int | None
    pad: int | None
    released: Released
    after: tuple[int, ...] = ()  # what the tokenizer itself puts after a text
    files: TokenizerFiles | None = None
    changed_tokens: Sequence[Json] = ()  # the added tokens that the settings files add to tokenizer.json
    unknown: int | None = None  # the id for text that the vocabulary cannot spell
    special_text: SpecialText = field(default_factory=SpecialText)
    fast: FastTokenizer | None = None  # a faster way to the ids of `encode`. gigatoken has only BPE.

    @property
    def facts(self) -> TokenizerFacts:
        return TokenizerFacts(self.digest, self.files.revision if self.files else None, self.pad, self.eos)

    @property
    def saved_files(self) -> dict[str, bytes]:
        """The fewest files that load as a tokenizer with this digest, by name. tokenizer.json is the last."""
        assert self.files
        main = {MAIN: self.files.contents[MAIN]}
        listed = {LISTED_TOKENS: {token["id"]: token for token in self.changed_tokens}}
        return {SETTINGS[0]: json.dumps(listed).encode(), **main} if self.changed_tokens else main

    def load_decoder(self) -> Callable[[list[int]], str]:
        if self.files is None:
            return _decode_bytes
        spec = with_tokens(_read_json(self.files, MAIN), self.changed_tokens)
        loaded = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return partial((loaded.compile() if _IS_1X else loaded).decode, skip_special_tokens=False)


def load_tokenizer(name: str, base: Path, storage: Storage, revision: str | None = None) -> Tokenizer:
    return make_tokenizer(read_tokenizer(name, base, storage, revision))


def make_tokenizer(files: TokenizerFiles | None) -> Tokenizer:
    """The tokenizer that these files describe. Without files, it is `bytes`."""
    if files is None:
        return Tokenizer(
            digest="bytes",
            file_digest="bytes",
            encode=_encode_bytes,
            load_chat_tokenizer=partial(byte_chat_tokenizer, _encode_bytes),
            bos=(),
            named_bos=None,
            eos=_BYTES_EOS,
            pad=None,
            released=Released(None, _BYTES_EOS),
        )
    in_file: Json = _read_json(files, MAIN) | {"truncation": None, "padding": None}  # These cut and pad.
    if isinstance(in_file.get("model"), dict) and in_file["model"].get("dropout"):
        raise PlanfeedError(
            f"{files.path} sets BPE dropout, which makes its ids random. Set `dropout` to null."
        )
    settings = {name: _read_json(files, name) for name in SETTINGS if name in files.contents}
    heeded = heeded_settings(settings)
    try:
        changed = changed_tokens(in_file, heeded)
        spec = with_tokens(in_file, changed)
        encode_batch = _batch_encoder(json.dumps(_with_specials_unspellable(spec)), special_as_text=True)
        before, after = _added_around(encode_batch)
    except Exception as error:  # The library raises plain `Exception`.
        raise PlanfeedError(
            f"tokenizer: {files.path} is not a tokenizer that can be loaded: {error}"
        ) from error

    as_listed = list(settings.values())
    by_priority = [*reversed(heeded), *as_listed]
    bos = named_token("bos", by_priority, spec)
    eos = find_eos(by_priority, spec, after)
    released = Released(named_token("bos", as_listed, in_file), find_eos(as_listed, in_file, after))
    # Any id will do for padding, and a fingerprint covers it. So it stays the one that it was in 0.1.0.
    pad = named_token("pad", as_listed, in_file)

    cost = _memory_cost(spec)
    spec_text = json.dumps(spec)  # The closure below keeps it, and text is far smaller than the dicts.

    def load_chat_tokenizer() -> ChatTokenizer:
        encode_special = _batch_encoder(spec_text, special_as_text=False)
        with_special = within_memory(partial(_encode, encode_special), cost)
        named_ids = {"bos_token": before[0] if bos is None and len(before) == 1 else bos, "eos_token": eos}
        templates = templates_in(files.contents, files.path_of, heeded[0])
        return make_chat_tokenizer(with_special, json.loads(spec_text), templates, heeded, named_ids)

    model = spec["model"]
    unk_settings = {"unk_token": model.get("unk_token"), "unk_token_id": model.get("unk_id")}
    unknown = named_token("unk", [unk_settings], spec)
    file_digest = digest_of(in_file)
    encode = within_memory(partial(_encode, encode_batch), cost)
    return Tokenizer(
        digest=digest_of(spec) if changed else file_digest,
        file_digest=file_digest,
        encode=encode,
        load_chat_tokenizer=load_chat_tokenizer,
        bos=before,
        named_bos=bos,
        eos=eos,
        pad=released.eos if pad is None else pad,
        released=released,
        after=after,
        files=files,
        changed_tokens=changed,
        # Each BOS or EOS that planfeed adds would be counted as unknown text.
        unknown=None if unknown in (bos, eos) else unknown,
        special_text=SpecialText(
            token["content"] for token in spec.get("added_tokens") or [] if token.get("special")
        ),
        fast=FastTokenizer(spec_text, encode) if "merges" in model else None,
    )


def _memory_cost(spec: dict[str, Any]) -> Cost:
    """The memory that encoding takes, set a little above the measured peaks.

    Those are of BPE and Unigram models on English, on Chinese, and on text that makes a token of each byte.
    """
    if not _IS_1X:
        return Cost(per_byte=100, per_token=210)
    if "ByteLevel" in json.dumps(spec.get("pre_tokenizer")):
        return Cost(per_byte=12, per_token=28)
    return Cost(per_byte=50, per_token=55)


class _OneThreadACall:
    """Switches off the library's own threads, so that `workers` is the number of cores in use.

    The setting holds for the whole process, so the last thread to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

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
    if _IS_1X:
        threads = tokenizers.get_max_threads()
        tokenizers.set_max_threads(1)
        try:
            yield
        finally:
            tokenizers.set_max_threads(threads)
        return
    name = "TOKENIZERS_PARALLELISM"
    setting = os.environ.get(name)
    os.environ[name] = "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if setting is None else {name: setting})


def _with_specials_unspellable(spec: dict[str, Any]) -> dict[str, Any]:
    """Give special tokens names that no text holds, and keep their ids.

    The library can be told not to search a text for them, but a model that looks up whole words
    still finds them in its own vocabulary: T5 would turn the text "</s>" into EOS.
    """
    model = spec["model"]
    added = spec.get("added_tokens") or []
    if "merges" in model:  # BPE builds its tokens from characters.
        return spec
    names = {token["content"]: f"\ufdd0{digest_of(token)}" for token in added if token.get("special")}
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram
        model = model | {"vocab": [[names.get(word, word), score] for word, score in vocabulary]}
    else:
        model = model | {"vocab": {names.get(word, word): number for word, number in vocabulary.items()}}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    added = [token | {"content": names.get(token["content"], token["content"])} for token in added]
    return spec | {"model": model, "added_tokens": added}


def _decode_bytes(ids: list[int]) -> str:
    spellings = (bytes([n]) if n < 256 else b"<eos>" if n == _BYTES_EOS else b"<%d>" % n for n in ids)
    return b"".join(spellings).decode(errors="replace")


def _encode_bytes(texts: list[str]) -> tuple[Array, Array]:
    encoded = [text.encode() for text in texts]
    return np.fromiter(map(len, encoded), np.int64, len(encoded)), np.frombuffer(b"".join(encoded), np.uint8)


def _encode(encode_batch: _EncodeBatch, texts: list[str]) -> tuple[Array, Array]:
    encodings = encode_batch(texts, False)
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    if not _IS_1X:
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return lengths, np.fromiter(ids, np.int32, lengths.sum())
    # Copying a few encodings at a time keeps them in the processor's cache. They are joined as bytes,
    # because `np.concatenate` would release and retake the GIL for each one.
    tokens = np.empty(lengths.sum(), np.int32)
    done = 0
    for first in range(0, len(encodings), _ENCODINGS_PER_COPY):
        arrays: list[Any] = [
            np.from_dlpack(each.ids_dlpack) for each in encodings[first : first + _ENCODINGS_PER_COPY]
        ]
        joined = np.frombuffer(b"".join(arrays), np.int64)
        tokens[done : done + len(joined)] = joined
        done += len(joined)
    return lengths, tokens


def _batch_encoder(spec: str, *, special_as_text: bool) -> _EncodeBatch:
    """The library's batch encoder for a tokenizer.json, with one signature for 0.x and 1.x."""
    loaded = tokenizers.Tokenizer.from_str(spec)
    if _IS_1X:
        encode = loaded.compile().encode_batch
        return lambda texts, add: encode(texts, add_special_tokens=add, encode_special_tokens=special_as_text)
    loaded.encode_special_tokens = special_as_text
    return lambda texts, add: loaded.encode_batch_fast(texts, add_special_tokens=add)


def _added_around(encode: _EncodeBatch) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after a text, found by encoding "" and "a"."""
    added = tuple(encode([""], True)[0].ids)
    if not added:
        return (), ()
    plain, whole = (tuple(encode(["a"], add)[0].ids) for add in (False, True))
    for cut in range(len(added), 0, -1):
        if whole == added[:cut] + plain + added[cut:]:
            return added[:cut], added[cut:]
    return (), added


def _read_json(files: TokenizerFiles, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(files.contents[name])}
    except (ValueError, TypeError, RecursionError) as error:
        raise PlanfeedError(f"tokenizer: {files.path_of(name)} is not a JSON object: {error}.") from error
