"""The notes that a plan may hold on a named data set, and what the summary advises for them."""

READ_ONCE = "repeated_files_of_the_card_read_once"
READ_WHOLE = "text_files_read_as_one_record"
IN_NO_SPLIT = "data_files_left_out_as_their_names_show_no_split"
NAMED_LIKE_HELD_OUT = "files_in_train_that_are_named_like_test_or_validation"
MISSING = "numbered_files_missing_from_the_split"
CACHED_REVISION = "cached_revision_used_as_the_hub_was_not_reached"

REMEDIES = {
    READ_ONCE: ". To see a file more often, give it an input of its own with `repeat`",
    READ_WHOLE: ". Set `records: line` to read them as `datasets` does, or `records: file` to keep this",
    IN_NO_SPLIT: ". To read them, list the data in `files`",
    NAMED_LIKE_HELD_OUT: ". To leave them out, list the data in `files`",
    MISSING: ". If that is not meant, copy the data set again",
}
