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
TOKENIZED_AGAIN = "files_tokenized_again_as_gigatoken_gave_other_ids"

# From rendering conversations.
IGNORED_LOSS_FLAGS = "messages_whose_loss_flag_is_ignored"
LOST_REASONING = "responses_that_lose_their_reasoning"
UNWRITTEN_PROMPT = "conversations_with_a_response_that_does_not_follow_the_generation_prompt"
UNWRITTEN_REASONING = "earlier_reasonings_that_the_chat_template_leaves_out"

# From holding a template's {% generation %} tags to the rule for targets.
TAGS_ON_LESS = "conversations_whose_generation_tags_leave_out_part_of_the_responses"
TAGS_ON_MORE = "conversations_whose_generation_tags_enclose_more_than_the_responses"
TAGS_ALONE = "conversations_whose_generation_tags_cannot_be_checked"
UNTAGGED_REASONING = "conversations_whose_generation_tags_leave_out_reasoning"

# From encoding examples and pairs.
SPELLED_IN_MESSAGE = "messages_that_spell_a_special_token"  # It needs no remedy.
BLANK_NULLS = "nulls_left_blank_in_a_prompt"  # Nor does this.
TEMPLATE_UNUSED = "files_of_plain_text_that_the_chat_template_is_not_applied_to"
EMPTY_MESSAGES = "empty_questions_or_responses_made_from_columns"
SYSTEM_TWICE = "conversations_whose_own_system_message_replaces_the_column"

# From encoding pairs alone.
SAME_SIDES = "pairs_whose_sides_are_identical"
EMPTY_ANSWER = "pairs_with_an_empty_answer"
NO_PROMPT = "pairs_with_no_prompt"
PROMPT_TWICE = "pairs_whose_answers_repeat_the_prompt"
PROMPT_FROM_SIDES = "pairs_whose_prompt_is_taken_from_their_sides"
PROMPT_ENDS_IN_RESPONSE = "pairs_whose_prompt_ends_in_a_response"
SHORT_PROMPT = "pairs_whose_prompt_ends_in_other_tokens_than_at_inference"
OTHERS_IN_ANSWER = "pairs_with_a_user_or_tool_message_in_an_answer"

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

# The notes that tell of one run of ingest, and not of the data. No shard stores them.
RUN_NOTES = (KEPT_SHARD, KEPT_FILE, TOKENIZED_AGAIN)

_HOW_TO_TAKE = (
    "To take them, list the input again as a new source, for a new stage. For a new run, delete any lock and "
    "plan without --keep"
)
_HOW_TO_UNTAG = "set `chat_template` to a copy without `{% generation %}` and `{% endgeneration %}`"
_HOW_TO_THINK = "set the template's switch, which is mostly `template_kwargs: {enable_thinking: true}`"
_REMEDIES = {
    JOINED_ROWS: "If quotes are plain text, set `quotes: false`; if they are not, `quotes: true`",
    UNREADABLE_VALUES: "Without `on_error: skip`, the error names the first",
    SPECIAL_AS_TEXT: "It stays plain text. If the token is meant, set `special_tokens: true`",
    DOUBLED_ENDS: "They have it twice. Set `bos` or `eos` to false, or list its id in `strip_tokens`",
    TOKENIZED_AGAIN: (
        "They have the ids of tokenizers. Files that gigatoken finished were compared only by a sample. To "
        "be sure of those, uninstall gigatoken and ingest into a new store"
    ),
    IGNORED_LOSS_FLAGS: "A flag can only turn a response's loss on or off. For prompts, set `target_prompts`",
    LOST_REASONING: "The chat template drops it from past turns. To train on it, set `split_turns: true`",
    UNWRITTEN_PROMPT: (
        "The chat template opens it otherwise than at inference, mostly in whether the model is to think. "
        "Set `template_kwargs` or `chat_template` to suit the data"
    ),
    UNWRITTEN_REASONING: "To train on them, set `chat_template` to one that writes reasoning",
    TAGS_ON_LESS: f"The model must write that part, yet it is no target. To train on it, {_HOW_TO_UNTAG}",
    TAGS_ON_MORE: f"Text before a response or after its stop is a target. To leave it out, {_HOW_TO_UNTAG}",
    TAGS_ALONE: (
        "A response does not follow the generation prompt or has no stop, so all that the tags enclose is a "
        f"target, even a header. See it with `planfeed preview`. If the data has reasoning, {_HOW_TO_THINK}"
    ),
    UNTAGGED_REASONING: f"It is in the tokens, but is no target. To train on it, {_HOW_TO_THINK}",
    TEMPLATE_UNUSED: (
        "`chat_template` applies only to conversations. To make one of the columns, set "
        "`messages: {user: COLUMN, assistant: COLUMN}`, which for pairs has no `assistant`"
    ),
    EMPTY_MESSAGES: "A null or missing value is empty text. To leave them out, use `where` or `preprocess`",
    SYSTEM_TWICE: "To use the column, remove that message with `preprocess`",
    SAME_SIDES: "They teach nothing, yet count in the mean loss. To leave them out, use `preprocess`",
    EMPTY_ANSWER: "Only its stop token is a target. To leave them out, use `where` or `preprocess`",
    NO_PROMPT: "If a column holds it, name that with `prompt`",
    PROMPT_TWICE: "They have it twice, as in TRL. To have it once, remove the column with `preprocess`",
    PROMPT_FROM_SIDES: "The sides are whole conversations, so the column that repeats them is not used",
    PROMPT_ENDS_IN_RESPONSE: "The answers follow it as a second one. Check what `prompt` or `messages` names",
    SHORT_PROMPT: (
        "As in TRL, targets start where the tokens differ. In text, move a prompt's last space to the answers"
    ),
    OTHERS_IN_ANSWER: "As in TRL, it is a target",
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


def left_out_notes(counts: dict[str, int]) -> dict[str, int]:
    """The notes on what a chat template did not write, from the count of each kind, such as `messages`."""
    return {f"{kind}_that_the_chat_template_leaves_out": count for kind, count in counts.items()}
