"""Translating a config of o41-training-data, a loader of fixed-shape numeric columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.settings import Storage
from planfeed.planner.config.inputs import Input
from planfeed.planner.config.schema import Bytes, Name, Number, Size
from planfeed.planner.discovery.o41_manifest import resolve_manifest
from planfeed.planner.discovery.paths import local_path
from planfeed.tools.importers.their_settings import REQUIRED, Theirs, read_plain
from planfeed.tools.importers.translation import NEW_ORDER, Translation

_LIMITS = {
    "memoryLimitBytes": ("memory_bytes", Bytes),
    "maxRecordBytes": ("max_record_bytes", Bytes),
    "maxRowGroupBytes": ("max_row_group_bytes", Bytes),
}
_DECLARED = {"etag": ("etag", str), "sizeBytes": ("size_bytes", Bytes), "rows": ("rows", Number)}
_FIELD = {
    **{key: (key, Name) for key in ("name", "from", "dtype")},
    "length": ("length", Size),
    "shape": ("shape", list[Size]),
    "pad": ("pad", bool | int | float),
}
_REASONS = {
    "rank": "One plan serves all ranks. The Loader takes its rank from the launcher.",
    "threads|lookahead|prefetchBatches": "Speed is set on the Loader, and changes no batch.",
    "maxShardRows": "Files are streamed, so they may have any size.",
    "storage": "Endpoints and credentials are never copied into a config.",
    "bufferRows": f"Whole sources are shuffled, anew each epoch, with no buffer. {NEW_ORDER}",
}


def translate(out: Translation, steps: Sequence[int]) -> dict[str, Any]:
    theirs = Theirs(read_plain(out.file))
    ranks = theirs.take("worldSize", Size, 1)
    stages = theirs.sections("stages")
    keeps_last_round = theirs.take("allowIncompleteGroup", bool, False)
    config: dict[str, Any] = {
        "seed": theirs.take("seed", int, 0),
        "mesh": {"dp": ranks},
        "fields": _fields(theirs),
        "mix_by": "rows",
    }
    if limits := theirs.renamed(_LIMITS):
        config["limits"] = limits
    config |= {"sources": {}, "stages": []}
    for number, (stage, length) in enumerate(zip(stages, _lengths(stages, steps), strict=True)):
        size = stage.take("batchSize", Size, REQUIRED)
        mix = {}
        rows = []
        for index, source in enumerate(stage.sections("sources")):
            # o41 starts a stage's sources from the beginning, so each stage gets sources of its own.
            name = f"stage{number}_source{index}"
            config["sources"][name], count = _source(out, stage, source)
            mix[name] = source.take("weight", float, 1)
            rows.append(count if mix[name] else 0)
        if len(mix) > 1:
            out.note(stage.key_path("sources"), "Sources take turns in exact shares, not by a random draw.")
        ours = {**length, "global_batch_size": size * ranks, "micro_batch_size": size, "mix": mix}
        if "epochs" in length:
            ours["drop_last"] = _drops_last(
                out, stage, _total(rows), size, ranks, keeps_last_round=keeps_last_round
            )
        else:
            stage.skip("dropLast")
            out.note(stage.key_path("infinite"), "Batches run on across epochs: none is short or dropped.")
        config["stages"].append(ours)
    if len(stages) > 1:
        out.note("stages", "Each follows the last by itself. `loader.seek(stage=...)` replaces `advance`.")
    out.note_unread(theirs, _REASONS)
    return config


def _lengths(stages: list[Theirs], steps: Sequence[int]) -> list[dict[str, int]]:
    """Each stage's length: one epoch, or for an infinite stage its count from `steps`."""
    infinite = [stage for stage in stages if stage.take("infinite", bool, True)]
    if len(steps) != len(infinite) and not (len(steps) == 1 and infinite):
        if not infinite:
            raise PlanfeedError(
                "--steps is the length of an infinite stage, and there is none. Leave it out."
            )
        raise PlanfeedError(
            f"A plan has an end, and these stages have none: {', '.join(stage.path for stage in infinite)}. "
            "Give --steps N once for all of them, or once for each."
        )
    counts = dict.fromkeys(infinite, steps[0]) if len(steps) == 1 else dict(zip(infinite, steps, strict=True))
    return [{"steps": counts[stage]} if stage in counts else {"epochs": 1} for stage in stages]


def _fields(owner: Theirs) -> list[dict[str, Any]]:
    return [field.renamed(_FIELD) for field in owner.sections("fields")]


def _source(out: Translation, stage: Theirs, source: Theirs) -> tuple[dict[str, Any], int | None]:
    """Our source, and its number of rows if o41's config or manifest declares that."""
    if ("files" in source) == ("manifestUri" in source):
        raise PlanfeedError(f"{source.path}: expected either `files` or `manifestUri`.")
    ours: dict[str, Any] = {}
    encoding = stage.take("encoding", Name)
    if "files" in source:
        ours["files"] = [
            {"uri": out.path(file.take("uri", Name, REQUIRED), source.key_path("files"))}
            | file.renamed(_DECLARED)
            for file in source.sections("files")
        ]
        rows = [file.get("rows") for file in ours["files"]]
    else:
        uri = source.take("manifestUri", Name)
        encoding = None  # An o41 manifest names its encoding, so the stage's does not apply.
        chosen = source.renamed(
            {"split": ("split", Name), "curriculumStages": ("curriculum_stages", list[Name])}
        )
        ours |= {"manifest": out.path(uri, source.key_path("manifestUri")), **chosen}
        try:
            manifest = local_path(str(out.find(uri) or uri), Path())  # An import makes no request.
            listed = resolve_manifest(Input(manifest=str(manifest), **chosen), Path(), Storage(), source.path)
            rows = [file.rows for file in listed.files]
        except PlanfeedError:
            out.note(source.key_path("manifestUri"), "It cannot be used as it is now. Planning will say why.")
            rows = [None]
    if encoding := source.take("encoding", Name, encoding):
        ours["format"] = encoding
    if encoding == "jsonl.gz":
        out.note(source.path, "o41 skips lines that are not JSON objects. For that, set `on_error: skip`.")
    if "fields" in source:
        ours["fields"] = _fields(source)
    stage.section("shuffle")  # so that its keys get their notes
    return ours | {"shuffle": "shuffle" in stage}, _total(rows)


def _total(counts: Sequence[int | None]) -> int | None:
    """The sum, or None if any count is unknown."""
    return None if None in counts else sum(filter(None, counts))


def _drops_last(
    out: Translation, stage: Theirs, rows: int | None, size: int, ranks: int, *, keeps_last_round: bool
) -> bool:
    """The `drop_last` that comes closest to what o41 does at the end of a finite stage.

    o41 drops a short batch if `dropLast` is set. A round is one batch for each rank. Unless
    `keeps_last_round`, o41 then drops a last round in which some rank would get no batch.
    """
    drops_short: bool = stage.take("dropLast", bool, False)
    if drops_short and (ranks == 1 or not keeps_last_round):
        return True
    if not keeps_last_round and rows is not None and -(-rows // size) % ranks:
        out.note(stage.path, "o41 drops this stage's incomplete last round, so `drop_last` is true.")
        return True
    may_keep_more = drops_short or (ranks > 1 and not keeps_last_round and rows is None)
    doubt = " It may hold rows that o41 dropped." if may_keep_more else ""
    out.note(stage.path, f"The last step is filled with empty rows, which `row_mask` marks.{doubt}")
    return False
