"""The notes on columns that a file has and the config does not use, and what to do about those that matter.

These notes depend on the config, so locks and plans hold them and stored shards do not.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

UNUSED = "unused_column:"  # Before a column's name, this note lists it.
_IGNORED_PREFIX, _IGNORED_SUFFIX = "files_whose_column_", "_is_ignored"  # This one warns of it.

# Usual names of columns that change what a record means, in lower case.
MASKS = ("labels", "loss_mask", "attention_mask", "completion_mask", "assistant_masks")
PAIRS = ("chosen", "rejected")
RATINGS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight", "sample_weight")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
HISTORY = ("history",)
ALPACA = ("instruction", "input", "output")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")

_REMEDIES = {
    MASKS: "Every token is a target. To mask some, name the column as `labels` or `loss_mask`",
    PAIRS: "To train on preference pairs, set `layout: preference`",
    RATINGS: (
        "Responses that are marked as bad are trained on like the others. Select by the column with `where`, "
        "or hand it to your loss with `batch_columns`"
    ),
    WEIGHTS: "All records weigh the same. To weigh the loss, hand the column to it with `batch_columns`",
    SYSTEM: (
        "The model will not see the system prompt. Set `system: COLUMN` beside `messages`, or give "
        "`messages: {system: COLUMN, user: COLUMN, assistant: COLUMN}`"
    ),
    TOOLS: "The model will not see the tools. Set `tools: COLUMN`",
    HISTORY: "The model will not see the earlier turns. Name the column as `history` in `messages`",
    ALPACA: (
        "To read Alpaca's columns, and train on the output alone, give "
        '`messages: {user: "{instruction}\\n\\n{input}", assistant: output}`'
    ),
    MEDIA: "Images, audio and video are not supported, so the text is trained on without them",
}
_REMEDY_OF = {name: remedy for names, remedy in _REMEDIES.items() for name in names}


def ignored_note(column: str) -> str:
    return _IGNORED_PREFIX + column + _IGNORED_SUFFIX


def ignored_column(note: str) -> str | None:
    """The column that a note warns of, if it is such a note."""
    column = note.removeprefix(_IGNORED_PREFIX).removesuffix(_IGNORED_SUFFIX)
    return column if note == ignored_note(column) and column.lower() in _REMEDY_OF else None


def split_off_unused(notes: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
    """The notes that count something, and the sorted names of the unused columns."""
    counts = {note: count for note, count in notes.items() if not note.startswith(UNUSED)}
    return counts, sorted(note.removeprefix(UNUSED) for note in notes.keys() - counts.keys())


def column_warnings(notes: Mapping[str, int]) -> Iterator[str]:
    """A sentence for each remedy that some of `notes` call for."""
    by_remedy = defaultdict[str, dict[str, int]](dict)
    for note, files in notes.items():
        if column := ignored_column(note):
            by_remedy[_REMEDY_OF[column.lower()]][f"`{column}`"] = files
    for remedy, columns in by_remedy.items():
        names = ", ".join(columns)
        subject = f"the columns {names} are" if len(columns) > 1 else f"the column {names} is"
        files = max(columns.values())
        yield f"warning: {subject} ignored in {files:,} file{'s' * (files > 1)}. {remedy}"
