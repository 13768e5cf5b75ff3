"""`planfeed report`: its figures and plots against what a loader gives."""

import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from random import Random
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import yaml
from support import numbered, plan, plan_records, steps_of, tokens_in, write_jsonl, write_tokens
from support.commands import call

from planfeed.executor import view


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tree = TreeBuilder()
        self.feed(Path(path).read_text())
        self.root = self.tree.close()
        self.text = " ".join(self.root.find("body").itertext())
        self.figures = {term.text: value.text for term, value in self.root.find(".//dl")}

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)

    def table(self, name):
        return {row[0].text: [c.text for c in row[1:]] for row in self.root.find(f".//*[@id='{name}']/tbody")}

    def plot(self, title):
        return self.root.find(f".//svg[@aria-label='{title}']")

    def levels(self, title, name):
        """A shape's values from left to right, read off the plot's own axis."""
        plot = self.plot(title)
        grid = [float(line.get("y1")) for line in plot.findall("line") if line.get("y1") == line.get("y2")]
        labels = [text.text for text in plot.findall("text[@text-anchor='end']")]
        values = [float(label.rstrip("%")) / (100 if "%" in label else 1) for label in labels]
        (shape,) = (path for path in plot.findall("path") if path[0].text.startswith(name))
        heights = re.findall(r"V([\d.]+)", shape.get("d").split("L")[0])
        return np.interp(list(map(float, heights)), grid[::-1], values[::-1])


def report(*arguments, folder="plan"):
    answer = call("report", folder, "-o", "report.html", *arguments)
    assert answer.code == 0, answer
    return Page("report.html")


@pytest.fixture
def lengths():
    """Plans two stages of two sources, whose tokens are all 1 and all 2."""
    random = Random(0)
    sizes = {name: [random.randint(1, 40) for _ in range(60)] for name in "ab"}
    sources = {
        name: write_tokens(f"{name}.jsonl", [[token] * size for size in sizes[name]])
        for token, name in enumerate("ab", 1)
    }
    stages = [
        {"name": "first", "steps": 9, "mix": {"a": 3, "b": 1}},
        {"name": "second", "steps": 6, "mix": {"a": 1, "b": 2}, "seq_len": 32},
    ]
    shape = {"seq_len": 16, "global_batch_size": 8, "micro_batch_size": 2, "packing": "none"}
    plan(sources=sources, stages=stages, mesh={"dp": 2}, skip_steps=[[2, 3]], **shape)
    return sizes


@pytest.mark.parametrize("slices_at_once", [40, 1 << 19])
def test_the_plots_show_what_a_loader_gives(lengths, monkeypatch, slices_at_once):
    monkeypatch.setattr(view, "_SLICES_AT_ONCE", slices_at_once)
    page, steps = report(), steps_of()
    tokens = [tokens_in(step) for step in steps]
    shares = [each.count(1) / len(each) for each in tokens]
    assert page.levels("Mix over steps", "a") == pytest.approx(shares, abs=0.001)
    padding = [1 - len(each) / (8 * (16 if step < 8 else 32)) for step, each in enumerate(tokens)]
    assert page.levels("Padding over steps", "mean") == pytest.approx(padding, abs=0.001)
    costs = np.array([[sum(len(piece) ** 2 for piece in row) for row in step] for step in steps])
    by_rank = costs.reshape(-1, 2, 2, 2).sum(axis=3)
    waits, means = by_rank.max(axis=1).sum(axis=1), by_rank.mean(axis=1).sum(axis=1)
    assert page.levels("Imbalance over steps", "mean") == pytest.approx(waits / means, abs=0.001)
    assert page.figures["imbalance"] == f"{waits.sum() / means.sum():.3f}"
    assert page.table("account")["b"][3] == f"{tokens_in(steps).count(2):,}"

    plot = page.plot("Mix over steps")
    left, right = (float(plot.find("line").get(end)) for end in ("x1", "x2"))
    marks = {
        mark[0].text: round((float(mark.get("x1")) - left) / (right - left) * len(steps))
        for mark in plot.findall("line[@class='mark']")
    }
    assert marks == {"first": 0, "second": 8}


def test_one_bad_step_shows_in_a_long_run():
    records = [[1] * (1 if number == 1234 else 4) for number in range(2000)]
    plan_records(records, seq_len=4, global_batch_size=1, packing="none", shuffle=False)
    page = report()
    worst = page.levels("Padding over steps", "worst")
    assert (len(worst), np.flatnonzero(worst).tolist()) == (200, [123])
    assert worst[123] == pytest.approx(0.75, abs=0.001)
    assert page.levels("Padding over steps", "mean")[123] == pytest.approx(0.075, abs=0.001)


def test_lengths_are_of_records_and_without_the_store_of_slices(lengths):
    page = report()
    for name, own in lengths.items():
        assert page.table("lengths")[name][:3] == ["60", f"{np.mean(own):.1f}", str(max(own))]
    assert page.levels("Lengths of records", "share of records").sum() == pytest.approx(1, abs=0.01)
    slices = [len(piece) for step in steps_of() for row in step for piece in row if piece[0] == 1]

    shutil.move(".planfeed", "moved")
    assert "--store" in call("report", "plan").err
    without = Page("report.html")
    assert "those of the planned slices" in without.text
    assert without.table("lengths")["a"][:3] == [str(len(slices)), f"{np.mean(slices):.1f}", str(max(slices))]
    assert report("--store", "moved").text == page.text


def test_names_stay_text_and_the_page_needs_nothing_else():
    name = '</title></svg><script>alert(1)</script>"><img src=x>&amp;'
    sources = {name: write_tokens("a.jsonl", numbered([3] * 8)), "b\x1b\u202e": "a.jsonl"}
    plan("<b>plan", sources=sources, seq_len=4, global_batch_size=2, stages=[{"name": name, "steps": 2}])
    page = report(folder="<b>plan")
    assert list(page.table("account")) == [name, r"b\x1b\u202e"]
    assert list(page.table("stages")) == [name]
    assert page.root.find(".//h1").text == "<b>plan"
    assert not {each.tag for each in page.root.iter()} & {"script", "img", "b", "link", "a"}
    assert not {key for each in page.root.iter() for key in each.attrib} & {"src", "href"}
    assert "url(" not in page.root.find(".//style").text


@pytest.mark.slow
def test_every_one_of_many_sources_is_listed():
    file = write_tokens("a.jsonl", numbered([4] * 4))
    mix = {f"s{number}": number for number in range(40)}
    stages = [{"steps": 100, "mix": mix}]
    plan(sources=dict.fromkeys(mix, file), seq_len=4, global_batch_size=8, stages=stages)
    page = report()
    assert all(set(page.table(name)) == set(mix) for name in ("mix", "epochs", "lengths", "account"))
    bands = [path[0].text for path in page.plot("Mix over steps").findall("path")]
    assert bands == [*(f"s{number}" for number in range(31, 40)), "31 other sources"]
    tokens = {name: int(cells[3]) for name, cells in page.table("account").items()}
    assert {name: float(cells[0]) for name, cells in page.table("epochs").items()} == {
        name: count / 16 for name, count in tokens.items()
    }


def test_one_step_without_a_mesh_and_on_one_that_is_given():
    plan_records(numbered([4, 2, 2]), seq_len=4, global_batch_size=3, packing="none", shuffle=False)
    page = report()
    assert (page.figures["steps"], page.figures["padding"]) == ("1", "33.33%")
    assert page.plot("Imbalance over steps") is None
    assert report("--mesh", "dp=2").figures["imbalance"] == f"{20 / 12:.3f}"


def test_a_plan_of_fields_counts_records():
    file = write_jsonl("a.jsonl", [{"x": [1, 2]}] * 6)
    fields = [{"name": "x", "dtype": "i32", "length": 2}]
    plan(sources={"a": file}, fields=fields, global_batch_size=4, drop_last=False, mesh={"dp": 2})
    page = report()
    assert (page.figures["records"], page.figures["padding"]) == ("6", "25.00%")
    assert "x i32[2]" in page.text


def test_an_encoder_decoder_is_padded_on_both_sides():
    file = write_jsonl("a.jsonl", [{"turns": [{"input_ids": [5, 6, 7], "labels": [8]}]}] * 4)
    made = plan(sources={"a": file}, layout="encoder_decoder", eos=2, seq_len=4, global_batch_size=2)
    page = report()
    assert page.figures["padding"] == f"{made['padding']:.2%}" == "37.50%"
    assert page.table("lengths")["a"][:3] == ["4", "5.0", "5"]


def test_an_imported_order_is_reported():
    config = {
        "sources": {"a": write_tokens("a.jsonl", numbered([4] * 4))},
        "seq_len": 4,
        "global_batch_size": 2,
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    plan(**config)
    assert call("export", "plan", "--to", "xtuner", "-o", "packs").code == 0
    np.save("order.npy", [0, 0, 1, 2, 2, 2])
    assert (
        call("import", "xtuner", "packs", "--order", "order.npy", "--config", "run.yaml", "-o", "new").code
        == 0
    )
    page = report(folder="new")
    assert (page.figures["tokens"], page.figures["padding"]) == ("24", "0.00%")
    assert "imported" in page.table("notes")


def test_only_a_report_is_replaced_without_force(lengths):
    assert report().text == report().text
    Path("mine.html").write_text("<!DOCTYPE html>mine")
    refused = call("report", "plan", "-o", "mine.html")
    assert (refused.code, Path("mine.html").read_text()) == (2, "<!DOCTYPE html>mine")
    assert "--force" in refused.err
    assert call("report", "plan", "-o", "mine.html", "--force").code == 0
    assert Path("mine.html").read_text() == Path("report.html").read_text()
    assert call("report", "plan", "-o", "plan/plan.json", "--force").code == 2
    assert call("verify", "plan").code == 0


def test_damage_is_refused_and_the_earlier_report_stays(lengths):
    before = report().text
    np.load("plan/samples.npy", mmap_mode="r+")[5, 1] += 1
    answer = call("report", "plan")
    assert (answer.code, "samples.npy" in answer.err) == (2, True)
    assert Page("report.html").text == before
