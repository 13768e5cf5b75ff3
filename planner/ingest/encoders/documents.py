"""Encodes documents, given as text or token ids. A bad record becomes an empty one, with its reason."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array, read_only
from planfeed.formats.common.jit import lean_kernel
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.plan.ingest_notes import DOUBLED_ENDS, SPECIAL_AS_TEXT
from planfeed.formats.readers.base import Column, Faults, Records
from planfeed.formats.readers.columnar.arrow_columns import is_list, plain_values
from planfeed.formats.shards.shard import MAX_TOKEN_ID
from planfeed.planner.chat.char_to_token import Encode
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.tokenizer.fast import FileEncoder
from planfeed.planner.tokenizer.long_texts import TextTooLongError
from planfeed.planner.tokenizer.texts import Texts, as_list

_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Encoded:
    """A batch of records as tokens."""

    lengths: Array  # [records]
    tokens: Array  # end to end
    is_target: Array | None  # for each token
    faults: Faults
    notes: Mapping[str, int] = field(default_factory=dict)  # counts of what was changed, for `Shard.notes`
    # The sorted positions in `tokens` at which a record's second or later sequence starts.
    sequence_starts: Array | None = None


def encode(records: Records, recipe: Recipe, resources: Resources, fast: FileEncoder | None) -> Encoded:
    """Tokenize or check a batch of documents, strip and add the recipe's ids, and read the loss mask."""
    faults = dict(records.faults)
    is_target = None
    notes = {}
    if recipe.text:
        assert resources.tokenizer
        texts = _texts(records.columns[recipe.text], recipe.text, faults)
        found = None
        if recipe.special_tokens:
            encode_texts = resources.chat_tokenizer().encode
        else:
            encode_texts = resources.tokenizer.encode
            spelled = resources.tokenizer.special_text.find_in(texts)
            notes[SPECIAL_AS_TEXT] = len(spelled)
            found = fast.encode(texts, spelled) if fast else None
        lengths, tokens = found or tokenize(encode_texts, as_list(texts), repr(recipe.text), faults)
    else:
        assert recipe.tokens
        lengths, tokens = _number_lists(records.columns[recipe.tokens], recipe.tokens, faults)
        bits = int(np.bitwise_or.reduce(tokens))  # One pass reveals any negative or large id.
        if 0 <= bits <= 0xFFFF:  # Narrow here, in parallel, to spare the file's single writer.
            tokens = tokens.astype(np.uint16, copy=False)
        elif not 0 <= bits <= MAX_TOKEN_ID:
            problem = f"in {recipe.tokens!r} is not a token id (0 to {MAX_TOKEN_ID:,})"
            _fault_first_wrong(faults, lengths, (tokens < 0) | (tokens > MAX_TOKEN_ID), tokens, problem)
        if recipe.masked:
            is_target = _loss_mask(records, recipe, lengths, tokens, faults)
    if faults:
        is_good = np.ones(records.count, bool)
        is_good[list(faults)] = False
        kept = np.repeat(is_good, lengths)
        lengths = lengths * is_good
        tokens = tokens[kept]
        is_target = None if is_target is None else is_target[kept]
    encoded = _strip(Encoded(lengths, tokens, is_target, faults, notes), recipe.strip)
    if recipe.special_tokens:
        encoded = replace(encoded, notes={**encoded.notes, DOUBLED_ENDS: _count_doubled(encoded, recipe)})
    return _surround(encoded, recipe.before, recipe.after)


def _texts(column: Column, name: str, faults: Faults) -> Texts:
    """A column's values as texts. A bad record's is empty."""
    if isinstance(column, pa.StringArray | pa.LargeStringArray) and not (faults or column.null_count):
        with suppress(pa.ArrowInvalid):  # Arrow does not check strings as it reads them.
            column.validate(full=True)
            return column.cast(pa.large_string())
    values = plain_values(column, name, faults)
    if not faults and set(map(type, values)) == {str}:
        return values
    for position, value in enumerate(values):
        if not isinstance(value, str):
            faults.setdefault(position, f"{name!r} is {brief(value)}, not text")
    return ["" if position in faults else value for position, value in enumerate(values)]


def tokenize(encode: Encode, texts: list[str], name: str, faults: Faults) -> tuple[Array, Array]:
    """The lengths and ids of some texts. One that cannot be encoded gets no tokens, and a fault."""
    try:
        return encode(texts)
    except TextTooLongError:
        raise
    except Exception:  # The library raises plain `Exception`, and does not say for which text.
        for position, text in enumerate(texts):
            try:
                text.encode()
                encode([text])
            except TextTooLongError:
                raise
            except UnicodeError as error:
                faults[position] = f"{name} is not valid Unicode ({error})"
            except Exception as error:
                faults[position] = f"the tokenizer refuses it ({error})"
    if not faults:
        raise PlanfeedError("The tokenizer fails on texts together that it accepts one by one.")
    return encode(["" if position in faults else text for position, text in enumerate(texts)])


def _number_lists(column: Column, name: str, faults: Faults, *, flags: bool = False) -> tuple[Array, Array]:
    """The lengths and values of a column of integer lists. With `flags`, booleans and floats pass too."""
    if not isinstance(column, list) and (found := _arrow_number_lists(column, flags=flags)):
        return found
    allowed = {int, bool, float} if flags else {int}
    lists = []
    for position, value in enumerate(plain_values(column, name, faults)):
        if not isinstance(value, list):
            faults.setdefault(position, f"{name!r} is {brief(value)}, not a list of whole numbers")
        elif not set(map(type, value)) <= allowed:
            wrong = next(item for item in value if type(item) not in allowed)
            faults.setdefault(position, f"{name!r} holds {brief(wrong)}, which is not a whole number")
        elif value and not -(2**63) <= min(value) <= max(value) < 2**63:
            faults.setdefault(position, f"{name!r} holds {brief(max(value, key=abs))}, which is out of range")
        lists.append(np.array([] if position in faults else value, np.float64 if flags else np.int64))
    return np.array([len(each) for each in lists], np.int64), np.concatenate([np.zeros(0, np.int64), *lists])


def _arrow_number_lists(column: pa.Array, *, flags: bool) -> tuple[Array, Array] | None:
    """The fast path of `_number_lists`, for an Arrow column. None if any record may be bad.

    Only the slow path words a fault, so that a record's reason does not depend on the rest of its batch.
    """
    if not is_list(column.type) or column.null_count:
        return None
    values = column.flatten()
    kind = column.type.value_type
    is_flag = pa.types.is_boolean(kind) or pa.types.is_floating(kind)
    if values.null_count or not (pa.types.is_integer(kind) or (flags and is_flag)):
        return None
    numbers = values.to_numpy(zero_copy_only=False)
    may_pass_int64 = pa.types.is_floating(kind) or kind == pa.uint64()
    if may_pass_int64 and not float(np.abs(numbers).max(initial=0)) < 2**63:  # NaN fails this too.
        return None
    return column.value_lengths().to_numpy().astype(np.int64), numbers


def _loss_mask(records: Records, recipe: Recipe, lengths: Array, tokens: Array, faults: Faults) -> Array:
    """Whether each token is a target, from the recipe's `loss_mask` or `labels` column."""
    name = recipe.loss_mask or recipe.labels
    assert name
    counts, values = _number_lists(records.columns[name], name, faults, flags=bool(recipe.loss_mask))
    uneven = counts != lengths
    if uneven.any():
        for position in np.flatnonzero(uneven).tolist():
            faults.setdefault(
                position, f"{name!r} has {counts[position]} values for {lengths[position]} tokens"
            )
        aligned = np.zeros(len(tokens), values.dtype)
        aligned[np.repeat(~uneven, lengths)] = values[np.repeat(~uneven, counts)]
        values = aligned
    if recipe.loss_mask:
        _fault_first_wrong(
            faults, lengths, (values != 0) & (values != 1), values, f"in {name!r} is neither 0 nor 1"
        )
        return np.asarray(values == 1)
    problem = f"in {name!r} is neither -100 nor the token at its place (labels must not be shifted)"
    _fault_first_wrong(faults, lengths, (values != tokens) & (values != _IGNORED_LABEL), values, problem)
    return np.asarray(values == tokens)


def _fault_first_wrong(faults: Faults, lengths: Array, is_wrong: Array, values: Array, problem: str) -> None:
    """Give a fault to each record that has a wrong value, and name the first such value in it."""
    wrong = np.flatnonzero(is_wrong)
    positions, firsts = np.unique(np.searchsorted(np.cumsum(lengths), wrong, side="right"), return_index=True)
    for position, value in zip(positions.tolist(), values[wrong[firsts]].tolist(), strict=True):
        # A mask may be integers in one batch and floats in the next. `g` prints both alike.
        faults.setdefault(position, f"{value:.15g} {problem}")


def _strip(encoded: Encoded, ids: tuple[int, ...]) -> Encoded:
    """Take at most one token off each end of a record, if it is one of `ids`."""
    if not ids:
        return encoded
    lengths = encoded.lengths
    ends = np.cumsum(encoded.lengths)
    edges = np.unique(np.concatenate([(ends - lengths)[lengths > 0], ends[lengths > 0] - 1]))
    stripped = edges[np.isin(encoded.tokens[edges], ids)]
    return replace(
        encoded,
        lengths=lengths - np.bincount(np.searchsorted(ends, stripped, side="right"), minlength=len(lengths)),
        tokens=np.delete(encoded.tokens, stripped),
        is_target=None if encoded.is_target is None else np.delete(encoded.is_target, stripped),
        notes={**encoded.notes, "stripped_tokens": len(stripped)},
    )


def _count_doubled(encoded: Encoded, recipe: Recipe) -> int:
    """How many records already begin or end with an id that the recipe adds there."""
    lengths = encoded.lengths[encoded.lengths > 0]
    ends = np.cumsum(lengths)
    has_bos = np.isin(encoded.tokens[ends - lengths], recipe.before)
    has_eos = np.isin(encoded.tokens[ends - 1], recipe.after)
    return int((has_bos | has_eos).sum())


def _surround(encoded: Encoded, before: tuple[int, ...], after: tuple[int, ...]) -> Encoded:
    """Add ids around each record that has tokens. Those after it are targets if its last token is."""
    if not (before or after):
        return encoded
    has_tokens = encoded.lengths > 0
    ends = np.cumsum(encoded.lengths)[has_tokens]
    starts = ends - encoded.lengths[has_tokens]
    positions = np.stack([starts] * len(before) + [ends] * len(after), axis=1).ravel()
    tokens = _with_ids(encoded.tokens, positions, before + after)
    is_target = encoded.is_target
    if is_target is not None:
        added = [np.zeros(len(ends), bool)] * len(before) + [is_target[ends - 1]] * len(after)
        is_target = np.insert(is_target, positions, np.stack(added, axis=1).ravel())
    lengths = encoded.lengths + has_tokens * len(before + after)
    return replace(encoded, lengths=lengths, tokens=tokens, is_target=is_target)


def _with_ids(tokens: Array, positions: Array, ids: tuple[int, ...]) -> Array:
    """`tokens` with `ids`, in rotation, before `positions`. It narrows them, to spare the one writer."""
    is_narrow = max(ids) <= 0xFFFF and (tokens.itemsize <= 2 or tokens.max(initial=0) <= 0xFFFF)
    out = np.empty(len(tokens) + len(positions), np.uint16 if is_narrow else np.int32)
    parts = out.itemsize // 2  # The kernel takes any id as this many uint16, so that it is compiled once.
    given = read_only(np.ascontiguousarray(tokens, out.dtype).view(np.uint16))
    added = np.array(ids, out.dtype).view(np.uint16)
    _insert(given, np.repeat(parts * positions, parts), added, out.view(np.uint16))
    return out


@lean_kernel
def _insert(tokens: Array, positions: Array, ids: Array, out: Array) -> None:
    """Copy `tokens` to `out`, inserting an id before each of `positions`. The ids are used in rotation.

    This is `numpy.insert` without the boolean mask that it builds.
    """
    start = 0
    for added in range(len(positions) + 1):
        end = positions[added] if added < len(positions) else len(tokens)
        source = tokens[start:end]
        target = out[start + added :]
        for i in range(len(source)):
            target[i] = source[i]
        if added < len(positions):
            out[end + added] = ids[added % len(ids)]
        start = end
