"""The notes of discovery and ingest that have a remedy, and the table of those remedies.

A note is a named count of something that the user should know. Shards, locks and plans store the names, so
a name never changes. The summary prints it with spaces for its underscores.
"""

# From reading a file.
JOINED_ROWS = "quoted_cells_that_hold_whole_rows"
UNREADABLE_VALUES = "unreadable_values_of_a_column_taken_as_null"

# From tokenizing documents.
SPECIAL_AS_TEXT = "documents_that_spell_a_special_token"
DOUBLED_ENDS = "documents_that_spell_the_bos_or_eos_that_is_added"

# From rendering conversations.
IGNORED_LOSS_FLAGS = "messages_whose_loss_flag_is_ignored"
LOST_REASONING = "responses_that_lose_their_reasoning"
UNWRITTEN_REASONING = "earlier_reasonings_that_the_chat_template_leaves_out"

# From choosing the files of a named data set.
READ_ONCE = "repeated_files_of_the_card_read_once"
READ_WHOLE = "text_files_read_as_one_record"
IN_NO_SPLIT = "data_files_left_out_as_their_names_show_no_split"
NAMED_LIKE_HELD_OUT = "files_in_train_that_are_named_like_test_or_validation"
MISSING = "numbered_files_missing_from_the_split"
CACHED_REVISION = "cached_revision_used_as_the_hub_was_not_reached"  # It needs no remedy.

# From keeping what an older planfeed gave to a run in flight, although this one would give something else.
KEPT_SHARD = "files_that_keep_an_older_shard"
KEPT_FILE = "files_that_older_rules_chose"
KEPT_NOTES = (KEPT_SHARD, KEPT_FILE)

_HOW_TO_TAKE = (
    "To take them, list the input again as a new source, for a new stage. For a new run, delete any lock and "
    "plan without --keep"
)
_REMEDIES = {
    JOINED_ROWS: "If quotes are plain text, set `quotes: false`; if they are not, `quotes: true`",
    UNREADABLE_VALUES: "Without `on_error: skip`, the error names the first",
    SPECIAL_AS_TEXT: "It stays plain text. If the token is meant, set `special_tokens: true`",
    DOUBLED_ENDS: "They have it twice. Set `bos` or `eos` to false, or list its id in `strip_tokens`",
    IGNORED_LOSS_FLAGS: "A flag can only turn a response's loss on or off. For prompts, set `target_prompts`",
    LOST_REASONING: "The chat template drops it from past turns. To train on it, set `split_turns: true`",
    UNWRITTEN_REASONING: "To train on them, set `chat_template` to one that writes reasoning",
    READ_ONCE: "To see a file more often, give it an input of its own with `repeat`",
    READ_WHOLE: "Set `records: line` to read them as `datasets` does, or `records: file` to keep this",
    IN_NO_SPLIT: "To read them, list the data in `files`",
    NAMED_LIKE_HELD_OUT: "To leave them out, list the data in `files`",
    MISSING: "If that is not meant, copy the data set again",
    KEPT_SHARD: f"This planfeed makes newer shards, whose tokens may differ. {_HOW_TO_TAKE}",
    KEPT_FILE: f"This planfeed has newer rules for a data set, whose files may differ. {_HOW_TO_TAKE}",
}


def remedy_suffix(note: str) -> str:
    """The text to print after a note: a full stop and its remedy, or nothing if it has none."""
    return f". {_REMEDIES[note]}" if note in _REMEDIES else ""
