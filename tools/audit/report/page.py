"""The report's sections, and the page that holds them. It needs no other file and runs no script."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element, tostring

import numpy as np

from planfeed.executor.view import PlanView
from planfeed.formats.common.arrays import Array
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import Manifest
from planfeed.tools.audit import info
from planfeed.tools.audit.folding import account_of
from planfeed.tools.audit.report.drawing import (
    NUM_COLOURS,
    STYLE,
    Plot,
    Ticks,
    legend,
    short,
    spark,
    table,
    tag,
    ticks,
)
from planfeed.tools.audit.report.measures import (
    LENGTH_EDGES,
    Lengths,
    Timeline,
    measure_timeline,
    ratio,
    record_lengths,
)
from planfeed.tools.output_kinds import REPORT, REPORT_START, start_of
from planfeed.tools.outputs import outside_of, writing

_MOST_LENGTH_TICKS = 14
_NO_STORE = (
    "The store lacks this plan's shards, so these lengths are those of the planned slices, not of whole "
    "records. Give --store if it has moved."
)


def write_report(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> list[str]:
    """Write the page, and return notes on what it could not show. An earlier report needs no `force`."""
    view = PlanView(plan, mesh)
    target = outside_of(plan, output)
    is_report = target.is_file() and start_of(target).startswith(REPORT_START)
    with writing(target, REPORT, force=force or is_report) as path:
        timeline = measure_timeline(view)
        has_tokens = not plan.manifest.layout.fields
        records = record_lengths(plan) if has_tokens else None
        path.write_bytes(
            (REPORT_START + tostring(_page(view, timeline, records), "unicode", method="html")).encode()
        )
    return [_NO_STORE] if has_tokens and records is None else []


def _page(view: PlanView, timeline: Timeline, records: Lengths | None) -> Element:
    manifest = view.plan.manifest
    colours = _colours(manifest, timeline)
    sections = {
        "Mix over steps": _mix(manifest, timeline, colours),
        "Stages": [table("stages", info.STAGE_HEADER, map(info.stage_cells, manifest.stages))],
        "Epochs": _epochs(manifest, timeline, colours),
        "Record lengths": _lengths(manifest, timeline, records, colours),
        "Padding": _padding(manifest, timeline),
        "Imbalance": _imbalance(view, timeline),
        "Token account": _account(manifest),
    }
    style = tag("style")
    style.text = STYLE
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("title", f"{view.plan.path.name} - planfeed report"),
        style,
    )
    figures = {
        "steps": f"{manifest.steps:,}",
        "rows": f"{manifest.rows:,}",
        _unit(manifest): f"{manifest.tokens:,}",
        **({} if manifest.layout.fields else {"targets": f"{manifest.targets / manifest.tokens:.1%}"}),
        "sources": f"{len(manifest.sources):,}",
        "padding": f"{1 - timeline.tokens.sum() / timeline.positions.sum():.2%}",
    }
    if view.data_ranks > 1:
        figures["imbalance"] = f"{timeline.max_cost.sum() / timeline.mean_cost.sum():.3f}"
    body = tag(
        "body",
        tag("h1", view.plan.path.name),
        tag("p", "Fingerprint ", tag("code", manifest.fingerprint)),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())),
        *(tag("section", tag("h2", title), *parts) for title, parts in sections.items()),
    )
    return tag("html", head, body, lang="en")


def _unit(manifest: Manifest) -> str:
    return "records" if manifest.layout.fields else "tokens"


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _colours(manifest: Manifest, timeline: Timeline) -> list[str]:
    """A CSS class for each source. Colours go to the sources with the largest share of any one stage."""
    firsts = np.searchsorted(timeline.edges, [stage.first_step for stage in manifest.stages if stage.steps])
    by_stage = np.add.reduceat(timeline.tokens, firsts)
    peaks = ratio(by_stage, by_stage.sum(axis=1, keepdims=True)).max(axis=0)
    chosen = sorted(np.argsort(-peaks, kind="stable")[:NUM_COLOURS].tolist())
    return [f"c{chosen.index(number)}" if number in chosen else "rest" for number in range(len(peaks))]


def _over_steps(manifest: Manifest, timeline: Timeline, y: Ticks, height: int) -> Plot:
    dividers = [(stage.first_step, stage.name) for stage in manifest.stages if stage.steps]
    return Plot(timeline.edges, ticks(0, manifest.steps, short, 1), "step", y, dividers, height)


def _mix(manifest: Manifest, timeline: Timeline, colours: list[str]) -> Iterator[Element]:
    shares = ratio(timeline.tokens, timeline.tokens.sum(axis=1, keepdims=True))
    longest = np.diff(timeline.edges).max()
    grain = f", over up to {longest:,} steps at a time" if longest > 1 else ""
    yield tag("p", f"Each source's share of the {_unit(manifest)}{grain}. Dashed lines begin stages.")
    labels = [line.label for line in timeline.lines]
    names = dict(sorted(zip(colours, labels, strict=True)))
    if colours.count("rest") > 1:
        names["rest"] = f"{colours.count('rest'):,} other sources"
    plot = _over_steps(manifest, timeline, ticks(0, 1, _percent, 0.01), 320)
    bands = [shares[:, np.array(colours) == css].sum(axis=1) for css in names]
    tops = np.cumsum([np.zeros(len(shares)), *bands], axis=0)
    yield plot.draw("Mix over steps", map(plot.band, tops[:-1], tops[1:], names, names.values()))
    yield legend(names.items())
    rows: list[list[Element | str]] = [
        [
            name,
            f"{total / manifest.tokens:.2%}",
            f"{by_period.max():.2%}",
            spark(timeline.edges, by_period, css, name),
        ]
        for name, total, by_period, css in zip(labels, timeline.tokens.sum(0), shares.T, colours, strict=True)
    ]
    yield table("mix", ["source", "share", "at its peak", "over steps, scaled to its peak"], rows)


def _epochs(manifest: Manifest, timeline: Timeline, colours: list[str]) -> Iterator[Element]:
    yield tag("p", "Passes over each source, the most repeated first.")
    epochs = [account_of(line, manifest).epochs for line in timeline.lines]
    most = max(1, *epochs)
    ranked = sorted(
        zip((line.label for line in timeline.lines), epochs, colours, strict=True), key=lambda each: -each[1]
    )
    rows: list[list[Element | str]] = [
        [name, f"{count:,.3f}", tag("i", css=f"bar {css}", style=f"width: {count / most:.2%}")]
        for name, count, css in ranked
    ]
    yield table("epochs", ["source", "epochs", ""], rows)


def _lengths(
    manifest: Manifest, timeline: Timeline, records: Lengths | None, colours: list[str]
) -> Iterator[Element]:
    if manifest.layout.fields:
        shapes = ", ".join(f"{each.name} {each.dtype}{list(each.shape)}" for each in manifest.layout.fields)
        yield tag("p", f"Every record has the same shape: {shapes}.")
        return
    if records:
        which = f"All records in the files, planned or not, before any is cut{_measured_as(manifest)}"
        yield tag("p", f"{which}. Empty ones are left out.")
    else:
        yield tag("p", tag("strong", _NO_STORE))
    lengths = records or timeline.slices
    colour_of = {line.name: css for line, css in zip(timeline.lines, colours, strict=True)}
    line_colours = [colour_of.get(line.name, "rest") for line in lengths.lines]
    yield from _histograms(manifest, lengths, "records" if records else "slices", line_colours)


def _measured_as(manifest: Manifest) -> str:
    """How `record_lengths` measures a record of several parts."""
    layout = manifest.layout
    if layout.holds_pairs:
        return ", with a pair's two sequences " + ("together" if layout.is_packed else "apart")
    if layout.kind == "encoder_decoder":
        return ", context and target together"
    return ", with each sequence of `split_turns` by itself" if info.splits_turns(manifest) else ""


def _histograms(manifest: Manifest, lengths: Lengths, noun: str, colours: list[str]) -> Iterator[Element]:
    seq_lens = sorted({stage.seq_len for stage in manifest.stages})
    first, end = _bins_shown(lengths, seq_lens)
    edges = np.log2(np.maximum(LENGTH_EDGES[first : end + 1], 0.5))  # The edge at 0 has no logarithm.
    counts = lengths.counts[:, first:end]
    tokens = lengths.tokens[:, first:end]
    by_count = counts.sum(axis=0) / counts.sum()
    by_tokens = tokens.sum(axis=0) / tokens.sum()
    powers = range(0, int(edges[-1]) + 1, 1 + int(edges[-1] - edges[0]) // _MOST_LENGTH_TICKS)
    plot = Plot(
        edges,
        [(power, f"{2**power:,}") for power in powers],
        "length in tokens; dashed lines mark seq_len",
        ticks(0, max(by_count.max(), by_tokens.max()), _percent, 0.001),
        [(np.log2(seq_len), f"{seq_len:,}") for seq_len in seq_lens],
    )
    names = {"rest": f"share of {noun}", "c0": "share of tokens"}
    band = plot.band(np.zeros_like(by_count), by_count, "rest", names["rest"])
    yield plot.draw(f"Lengths of {noun}", [band, plot.line(by_tokens, "c0", names["c0"])])
    yield legend(names.items())
    means = ratio(tokens.sum(axis=1), counts.sum(axis=1))
    rows: list[list[Element | str]] = [
        [name, f"{by_bin.sum():,.0f}", f"{mean:,.1f}", f"{longest:,}", spark(edges, by_bin, css, name)]
        for name, by_bin, mean, longest, css in zip(
            (line.label for line in lengths.lines), counts, means, lengths.longest, colours, strict=True
        )
    ]
    yield table("lengths", ["source", noun, "mean", "longest", f"{noun}, on the axis above"], rows)


def _bins_shown(lengths: Lengths, seq_lens: list[int]) -> tuple[int, int]:
    """The range of bins that holds every length and every `seq_len`, with a margin on both sides."""
    shortest = int(np.flatnonzero(lengths.counts.any(axis=0))[0])
    first = min(max(0, shortest - 1), int(np.searchsorted(LENGTH_EDGES, seq_lens[0])) - 1)
    return first, int(np.searchsorted(LENGTH_EDGES, 2 * max(seq_lens[-1], int(lengths.longest.max()))))


def _padding(manifest: Manifest, timeline: Timeline) -> Iterator[Element]:
    what = "rows that are empty" if manifest.layout.fields else "positions that hold no token"
    yield tag("p", f"The share of {what}.")
    padding = 1 - timeline.tokens.sum(axis=1) / timeline.positions
    yield from _trend(manifest, timeline, "Padding", 0, padding, timeline.worst_padding, _percent)


def _imbalance(view: PlanView, timeline: Timeline) -> Iterator[Element]:
    manifest = view.plan.manifest
    if view.data_ranks == 1:
        yield tag(
            "p", "With one data rank, none waits for another. To see a mesh, give one such as --mesh dp=8."
        )
        return
    mesh = info.mesh_text(view.mesh)
    planned = manifest.imbalance if view.mesh == manifest.mesh else None
    before = f" Before balancing it was {planned.before:.3f}." if planned else ""
    cost = info.cost_text(manifest)
    yield tag("p", f"The cost of the costliest rank over that of the mean one, on {mesh}, by {cost}.{before}")
    means = ratio(timeline.max_cost, timeline.mean_cost)
    yield from _trend(manifest, timeline, "Imbalance", 1, means, timeline.worst_imbalance, "{:.4g}".format)


def _trend(
    manifest: Manifest,
    timeline: Timeline,
    title: str,
    ideal: float,
    means: Array,
    worst: Array,
    label: Callable[[float], str],
) -> Iterator[Element]:
    """Plot each period's mean over its worst step, since a mean alone would hide a spike."""
    plot = _over_steps(manifest, timeline, ticks(ideal, worst.max(), label, 0.001), 220)
    names = {"c0": "mean", "c0 pale": f"worst step, at most {label(worst.max())}"}
    band = plot.band(np.full(len(worst), ideal), worst, "c0 pale", names["c0 pale"])
    yield plot.draw(f"{title} over steps", [band, plot.line(means, "c0", "mean")])
    yield legend(names.items())


def _account(manifest: Manifest) -> Iterator[Element]:
    counted = " Here a record counts as one token." if manifest.layout.fields else ""
    yield tag("p", f"Tokens in = planned + truncated + dropped + unread.{counted}")
    yield table("account", info.SOURCE_HEADER, info.source_lines(manifest))
    if selection := info.selection_lines(manifest):
        yield table("selection", info.SELECTION_HEADER, selection)
    if notes := info.notes(manifest):
        yield table("notes", ["about", "note"], notes)
