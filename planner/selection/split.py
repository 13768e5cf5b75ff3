"""`split_by`: a source becomes a group, with a member for each value of a column."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.shards.shard import read_index
from planfeed.formats.shards.store import Store
from planfeed.planner.config.run import InputKey
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.selection.inputs import InputSelection, Value, member_name

_MOST_MEMBERS = 10_000
_FILES_AHEAD = 8


def find_members(
    selections: Mapping[InputKey, InputSelection], store: Store, files: Sequence[IngestedFile]
) -> dict[str, list[str]]:
    """For each source with `split_by`, the names of its members: in the order of their values, null last."""

    def values_in(file: IngestedFile) -> set[Value]:
        offsets = read_index(file.folder, file.shard).offsets
        found: set[Value] = set()
        for values in selections[file.source, file.input].split_values(store, file.columns, offsets):
            found.update(values)
            _check_count(file.source, found)
        return found

    split_files = [file for file in files if selections[file.source, file.input].split_by]
    _check_types(selections, split_files)
    values_of: dict[str, set[Value]] = defaultdict(set)
    with threaded_map(values_in, split_files, _FILES_AHEAD) as by_file:
        for file, values in zip(split_files, by_file, strict=True):
            values_of[file.source] |= values
            _check_count(file.source, values_of[file.source])
    listed = {source for source, _ in selections}
    return {source: _names(source, values, listed) for source, values in values_of.items()}


def _check_types(selections: Mapping[InputKey, InputSelection], files: Iterable[IngestedFile]) -> None:
    """A source's inputs must agree on the column's type, since 1 and "1" would have one name."""
    types: dict[str, str] = {}
    for file in files:
        column = selections[file.source, file.input].split_by or ""
        kind = file.columns[column].type
        if kind.startswith("float"):
            raise PlanfeedError(
                f"sources.{file.source}.split_by: {column!r} holds fractions, and a source is split by text, "
                "integers or Booleans. For ranges of a score, list a source with a `where` for each."
            )
        kind = "int64" if kind == "uint64" else kind
        if kind != "null" and types.setdefault(file.source, kind) != kind:
            raise PlanfeedError(
                f"sources.{file.source}.split_by: {column!r} is {types[file.source]} in one input, and "
                f"{kind} in that of {file.path}. Put them in different sources."
            )


def _check_count(source: str, values: set[Value]) -> None:
    if len(values) > _MOST_MEMBERS:
        raise PlanfeedError(
            f"sources.{source}.split_by: the column has more than {_MOST_MEMBERS:,} values, and each would "
            "be a source. Split by another column, or keep fewer values with `where`."
        )


def _names(source: str, values: set[Value], listed: set[str]) -> list[str]:
    """The members' names. None may be another's, nor that of a source or a group in the config."""
    if not values:
        raise PlanfeedError(
            f"sources.{source}.split_by: no record is left to split. Check its files and its `where`."
        )
    under = (name.removeprefix(f"{source}/") for name in listed if name.startswith(f"{source}/"))
    owners = {f"{source}/{rest.partition('/')[0]}": f"sources.{source}/{rest}" for rest in under}
    names = []
    for value in sorted(values, key=lambda each: (each is None, each)):
        name = member_name(source, value)
        if name in owners:
            raise PlanfeedError(
                f"sources.{source}.split_by: the value {brief(value)} would be named {name}, which clashes "
                f"with {owners[name]}. Leave one of them out with `where`, or rename a source."
            )
        owners[name] = f"the value {brief(value)}"
        names.append(name)
    return names
