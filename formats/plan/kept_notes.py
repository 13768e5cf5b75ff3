"""The notes on what a run in flight keeps although ingest was corrected. Locks and plans count them."""

KEPT_SHARD = "files_that_keep_an_older_shard"
KEPT_FILE = "files_that_older_rules_chose"

_HOW_TO_TAKE = (
    "To take them, list the input again as a new source, for a new stage. For a new run, delete any lock and "
    "plan without --keep"
)
# What follows each in a summary.
REMEDIES = {
    KEPT_SHARD: f". This planfeed makes newer shards, whose tokens may differ. {_HOW_TO_TAKE}",
    KEPT_FILE: f". This planfeed has newer rules for a data set, whose files may differ. {_HOW_TO_TAKE}",
}
