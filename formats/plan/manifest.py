"""What plan.json holds. The names of these structs' fields are its keys."""

import math
from typing import Any, Literal

import msgspec

from planfeed.formats.common.hashing import digest_of, key_of
from planfeed.formats.plan.batch_columns import BatchColumns, BatchColumnType
from planfeed.formats.shards.shard import FIELD_DTYPES

FORMAT_VERSION = 2
_MUCH_PADDING = 0.05  # of a stage's positions


class StepRun(msgspec.Struct, frozen=True):
    """Consecutive steps of one size."""

    steps: int
    global_batch_size: int


class EpochSize(msgspec.Struct, frozen=True):
    """What to expect in an epoch of a source."""

    records: int
    tokens: int


class StageSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    first_step: int
    steps: int
    seq_len: int
    packing: str
    align: int
    micro_batch_size: int | None
    spans: list[StepRun]
    mix: dict[str, int]  # whole-number weights, as the mixer used them
    tokens: dict[str, int]  # by source
    hidden_size: int | None = None  # of `balance`. Without it, a slice's cost is that of attention alone.
    group_size: int | None = None  # `balance.group`
    batch_columns: dict[str, BatchColumnType] = {}
    ramp_to: dict[str, int] = {}  # the weights at a ramp's end. A source that only they have is 0 in `mix`.
    # By source: what the stage's `where` and exclusions leave of an epoch. It is set only if `is_padded`.
    filtered: dict[str, EpochSize] = {}

    @property
    def is_padded(self) -> bool:
        """Whether the stage has much padding under `best_fit`, which wider windows may reduce."""
        positions = self.seq_len * sum(run.steps * run.global_batch_size for run in self.spans)
        return self.packing == "best_fit" and sum(self.tokens.values()) <= (1 - _MUCH_PADDING) * positions


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """A source before and after `where` and `subsample`. Each record counts once, however it is repeated."""

    records_before: int
    tokens_before: int
    records_after: int  # An empty record is never selected.
    tokens_after: int
    times_seen: float  # how often the plan holds a record, on average over those that may be trained on
    notes: list[str]


class LostResponses(msgspec.Struct, frozen=True):
    """What `too_long` cost a source with `split_turns`."""

    dropped: int  # responses of which no token is left
    truncated: int


class Account(msgspec.Struct, frozen=True, kw_only=True):
    """Where a source's tokens went: tokens_in = planned + truncated + sum(dropped) + unread."""

    files: int
    records: int
    epochs: float
    tokens_in: int  # the tokens of its files, times the epochs begun
    planned: int
    truncated: int
    dropped: dict[str, int]  # by reason
    unread: int
    lost: float  # the share of the tokens looked at that filters dropped or truncation cut
    rows: int
    targets: int
    truncated_records: int
    dropped_records: dict[str, int]
    rows_cut_off: int  # rows that did not fill a last step, and that no later stage took
    notes: dict[str, int]  # what ingest left out or changed
    epoch_records: int = 0  # the records that an epoch draws, or 0 in a plan that does not say
    epoch_tokens: int = 0  # the tokens that those records give, on average
    selection: Selection | None = None  # None in a plan that does not say
    records_cut_off: int = 0  # the records that lie in `rows_cut_off`, wholly or in part
    unused_columns: list[str] = []  # of its files: those that are neither read nor stored
    # Only under `split_turns`. The records that `too_long` truncates or drops are then counted by sequence.
    lost_responses: LostResponses | None = None


class Imbalance(msgspec.Struct, frozen=True):
    """How uneven the ranks' work is, before and after balancing. 1 is perfectly even.

    It is the costliest rank's cost, summed over micro-steps, divided by the same sum for the mean cost.
    """

    before: float
    after: float


class FieldShape(msgspec.Struct, frozen=True):
    name: str
    dtype: Literal["i32", "i64", "f32", "f64", "bool"]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes of one record's value."""
        return math.prod(self.shape) * FIELD_DTYPES[self.dtype].itemsize


class Layout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a plan's rows hold.

    `kind` picks the planner's object for the layout (planner/layouts.py) and the executor's collator and
    outputs. Other code tells layouts apart by `is_packed`, `holds_pairs`, `sides`, and whether `fields` is
    empty.
    """

    kind: Literal["decoder_only", "encoder_decoder", "preference", "fields"]
    pad_id: int = 0
    # Only an encoder-decoder has these two.
    eos_id: int = 0
    decoder_start_id: int = 0
    fields: list[FieldShape] = []
    one_pair_a_row: bool = False  # preference pairs under `packing: none`

    def shape_key(self, seq_len: int, align: int, batch_columns: BatchColumns | None = None) -> int:
        """A hash of the settings that shape a stage's batches. It omits defaults, so more can be added."""
        settings = {"seq_len": seq_len, **msgspec.to_builtins(self)}
        if align > 1:
            settings["align"] = align
        if batch_columns:
            settings["batch_columns"] = batch_columns
        return key_of(settings)

    @property
    def is_packed(self) -> bool:
        """Whether a row is one array of tokens, in which its slices lie side by side."""
        return self.kind == "decoder_only" or (self.holds_pairs and not self.one_pair_a_row)

    @property
    def holds_pairs(self) -> bool:
        """Whether slices 2p and 2p + 1 of a row are the chosen and the rejected sequence of one record."""
        return self.kind == "preference"

    @property
    def sides(self) -> int:
        """How many arrays of `seq_len` positions a row has: one for each of its two slices, or just one."""
        return 2 if self.kind == "encoder_decoder" or self.one_pair_a_row else 1

    def row_positions(self, seq_len: int) -> int:
        """The most tokens that a row can hold."""
        return self.sides * seq_len


class FolderPaths(msgspec.Struct, frozen=True):
    """Two paths of one folder. `relative` holds if it moves with the plan, `absolute` if it stays behind."""

    relative: str
    absolute: str


class Caching(msgspec.Struct, frozen=True):
    """How a source is best read through a cache."""

    block_bytes: int
    cache_bytes: int  # with this much, a node that reads every row fetches each block once an epoch


class Baked(msgspec.Struct, frozen=True, omit_defaults=True):
    """Describes a baked plan: one that holds its rows' tokens, in training order."""

    rows_per_part: int
    glimpse: str | None = None  # a digest of a few pages of each file under `identity: index`
    steps: tuple[int, int] | None = None  # A and B, if it holds only the steps A:B


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    steps: int
    rows: int
    empty_rows: int
    slices: int
    max_row_slices: int = 0  # the most slices in one row. Version 1 does not record it.
    records: int  # slices that begin what is kept of a record
    tokens: int
    targets: int
    padding: float  # the share of positions that hold no token
    imbalance: Imbalance | None  # on the planned mesh, if it has several data ranks
    layout: Layout
    mesh: dict[str, int] | None
    stages: list[StageSummary]
    sources: dict[str, Account]
    # For each source with `split_by`: all its members together, and the records that are in none of them.
    groups: dict[str, Account] = {}
    settings: dict[str, Any]
    shards: int
    skipped_slices: int
    exclusions: int = 0  # the items of excluded.list
    imported: dict[str, int] | None = None  # for an imported order: its packs, by what became of them
    baked: Baked | None = None
    order_notes: list[str] = []  # where `order_version` 2 would give a much better order
    caching: dict[str, Caching]  # by source, as the config lists them
    payloads: list[Literal["store", "data", "url"]]  # where its shards' tokens lie
    store: FolderPaths
    data: FolderPaths  # the folder that holds the data files, but for those named by URL
    files: dict[str, str]  # digests, by name
    # Version 1 has neither of these.
    checksum_key: str = "0"  # in hex
    unkeyed_checksums: str | None = None  # the digest that checksums.npy would have without the key

    @property
    def key(self) -> int:
        """The int64 that each checksum is xored with, to tie it to this plan."""
        return int.from_bytes(int(self.checksum_key, 16).to_bytes(8, "big"), "big", signed=True)

    @property
    def row_order_digest(self) -> str:
        """A digest of the rows and their order within steps.

        The fingerprint covers that order only under `balance.group`. This digest is the same in every format
        version. Traces record it as `deal`.
        """
        return self.unkeyed_checksums or self.files["checksums.npy"]

    @property
    def identity(self) -> str:
        """Text that is equal for two plans just if they give every rank the same batches.

        It does not depend on the format version, on baking, or on where a plan finds its data. An
        unfinished bake records it, so its wording is fixed.
        """
        arrays = [self.files["boundaries.npy"], self.files["samples.npy"], self.row_order_digest]
        stages = [msgspec.structs.replace(stage, filtered={}) for stage in self.stages]
        assignment = digest_of(arrays, self.mesh, msgspec.to_builtins(stages))
        return f"plan {self.fingerprint}, dealt as {assignment}"

    @property
    def is_partly_baked(self) -> bool:
        return len(self.loadable_steps) < self.steps

    @property
    def loadable_steps(self) -> range:
        """The steps whose tokens can be read: all, unless only some were baked."""
        return range(*self.baked.steps) if self.baked and self.baked.steps else range(self.steps)

    def rows_of(self, steps: range) -> range:
        """The rows of some consecutive steps."""
        return range(self.rows_before(steps.start), self.rows_before(steps.stop))

    def rows_before(self, step: int) -> int:
        rows = 0
        for run in (run for stage in self.stages for run in stage.spans):
            rows += min(step, run.steps) * run.global_batch_size
            step = max(0, step - run.steps)
        return rows

    @property
    def cells_per_slice(self) -> int:
        """The width of batch_columns.npy, which a plan has if this is above 0."""
        return max(len(stage.batch_columns) for stage in self.stages)

    @property
    def unhashed_files(self) -> int:
        """How many data files were planned with `identity: index`."""
        accounts = self.listed_accounts.values()
        return sum(each.notes.get("files_identified_by_index_only", 0) for each in accounts)

    @property
    def listed_accounts(self) -> dict[str, Account]:
        """The account of each source that the config lists. The shard table numbers these."""
        return {name: self.groups.get(name) or self.sources[name] for name in self.settings["sources"]}

    def listed_as(self, source: str) -> str:
        """The config's name for a source: its own, or that of the source that `split_by` made it from."""
        return source if source in self.settings["sources"] else source.rpartition("/")[0]

    @property
    def cache_bytes(self) -> int:
        """The cache that the most demanding stage needs. A baked plan reads no byte twice."""
        in_use = (
            {self.listed_as(name) for name, used in each.tokens.items() if used} for each in self.stages
        )
        needs = (sum(self.caching[name].cache_bytes for name in names) for names in in_use)
        return 0 if self.baked else max(needs)


def steps_text(steps: range) -> str:
    """Some steps, in the form that `--steps` takes."""
    return f"steps {steps.start}:{steps.stop}"


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def micro_batch_size_for(share: int, planned: int | None) -> int:
    """The planned size, lowered until it divides a rank's share of a step."""
    return max(size for size in divisors(share) if size <= (planned or share))
