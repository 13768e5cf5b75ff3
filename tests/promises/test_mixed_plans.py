"""A folder that holds files of two plans is refused, or gives one plan's batches under its fingerprint."""

import itertools
import json
import os
import shutil
from pathlib import Path
from random import Random

import pytest
from support import as_lists, plan, write_jsonl
from support.commands import call
from support.old_plans import to_version_1

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

RANK = {"rank": 1, "mesh": {"dp": 2}, "prefetch": 0}
RECORDS = 12  # in each file, so that any two plans have arrays of the same sizes


def write_data(name, random):
    """Records of several lengths and counts of targets, so that steps differ in `loss_tokens`."""
    lengths = [2 + number % 7 for number in range(RECORDS)]
    records = [
        {"tokens": random.choices(range(1000), k=size), "loss_mask": [i >= size // 3 for i in range(size)]}
        for size in lengths
    ]
    return write_jsonl(name, records)


def make_plans(seed, difference, versions, *, baked=False):
    """Plans `a` and `b`. Returns what a rank gets from each."""
    random = Random(seed)
    x, y, z = (write_data(f"{name}.jsonl", random) for name in "xyz")
    config = {"sources": {"x": x, "y": y}, "seq_len": 8, "global_batch_size": 4, "packing": "none"}
    config |= {"seed": random.randrange(1000), "stages": [{"steps": 6, "mix": {"x": 1, "y": 1}}]}
    changes = {
        "seed": {"seed": config["seed"] + 1},
        "mesh": {"mesh": {"dp": 2}},
        "data": {"sources": {"x": x, "y": z}},
        "numbering": {"sources": {"y": y, "x": x}},
    }
    for name, own, version in zip("ab", [config, config | changes[difference]], versions, strict=True):
        folder = f"unbaked-{name}" if baked else name
        plan(folder, **own)
        if version == 1:
            to_version_1(folder)
        if baked:
            assert call("bake", folder, "-o", name).code == 0
    a, b = (read(Loader(name, **RANK)) for name in "ab")
    assert (a[0] == b[0]) == (difference in ("mesh", "numbering"))
    assert Path("a/samples.npy").read_bytes() != Path("b/samples.npy").read_bytes() or difference == "data"
    return a, b


def read(loader):
    """The fingerprint, each batch with the checkpoint after it, and whether it came to the end."""
    given = []
    try:
        with loader:
            given.extend((as_lists(batch), batch.loss_tokens, loader.state_dict()) for batch in loader)
    except PlanfeedError:
        return loader.fingerprint, given, False
    return loader.fingerprint, given, True


def is_one_of(outcome, expected):
    fingerprint, given, is_whole = outcome
    return any(
        fingerprint == own and given == (batches if is_whole else batches[: len(given)])
        for own, batches, _ in expected
    )


def files_in(folder):
    return sorted(
        str(path.relative_to(folder))
        for pattern in ("*.*", "tokens/*")
        for path in Path(folder).glob(pattern)
    )


def subsets():
    """Of the files in which the two plans differ."""
    names = [name for name in files_in("b") if Path("a", name).read_bytes() != Path("b", name).read_bytes()]
    return [some for count in range(len(names) + 1) for some in itertools.combinations(names, count)]


def mix(names, copy=os.link):
    """Make `mixed` a copy of `a`, with these files of `b`."""
    Path("mixed/tokens").mkdir(parents=True, exist_ok=True)
    for name in files_in("a"):
        Path("mixed", name).unlink(missing_ok=True)  # An earlier loader may still have it mapped.
        copy(f"{'b' if name in names else 'a'}/{name}", f"mixed/{name}")


def write_over(names):
    """In place, as `cp` does, so that a map sees it. No file gets shorter, which would kill its reader."""
    for name in names:
        with Path("mixed", name).open("r+b") as file:
            file.write(Path("b", name).read_bytes())


def outcome_of(folder, **options):
    try:
        return read(Loader(folder, **RANK, **options))
    except PlanfeedError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("baked", [False, True])
@pytest.mark.parametrize("versions", [(2, 2), (1, 1), (1, 2)], ids=str)
@pytest.mark.parametrize(("seed", "difference"), [*enumerate(["seed", "mesh", "data", "numbering"])])
def test_every_mix_of_two_plans_files(seed, difference, versions, baked):
    expected = make_plans(seed, difference, versions, baked=baked)
    whole = 0
    for names in subsets():
        mix(names)
        outcome = outcome_of("mixed")
        assert outcome is None or is_one_of(outcome, expected), names
        if outcome and versions != (1, 1):  # A key leaves only the plan that plan.json describes.
            assert is_one_of(outcome, [expected["plan.json" in names]]), names
        whole += bool(outcome and outcome[2])
    assert whole >= 2


@pytest.mark.slow
@pytest.mark.parametrize("baked", [False, True])
@pytest.mark.parametrize("versions", [(2, 2), (1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize(("seed", "difference"), [*enumerate(["seed", "mesh"], 10)])
def test_files_that_are_written_over_under_a_running_loader(seed, difference, versions, baked):
    (_, batches, _), _ = make_plans(seed, difference, versions, baked=baked)
    for names in subsets():
        if "plan.json" in names:  # It is read only once.
            continue
        mix([], shutil.copyfile)
        loader = Loader("mixed", **RANK)
        given = [(as_lists(batch), batch.loss_tokens) for batch in map(loader.nth, range(2))]
        write_over(names)
        try:
            given.extend((as_lists(batch), batch.loss_tokens) for batch in map(loader.nth, range(2, 6)))
        except PlanfeedError:
            assert names
        assert given == [each[:2] for each in batches[: len(given)]], names


@pytest.mark.parametrize("version", [1, 2])
def test_a_mix_at_a_url_is_refused(bucket, version):
    a, _ = make_plans(20, "seed", (version, version))
    rows = ["boundaries.npy", "samples.npy", "positions.npy", "checksums.npy"]
    for number, names in enumerate([[], rows, ["steps.npy"], [*rows, "steps.npy", "shards.npy"]]):
        mix(names)
        url = bucket.upload("mixed", f"mixed-{number}")
        outcome = outcome_of(url, storage=bucket.storage | {"retries": 0}, store=".planfeed")
        assert outcome == ((a[0], [], False) if names else a)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_does_not_load_into_a_mix(version):
    _, (_, batches, _) = make_plans(30, "seed", (version, version))
    mix(set(subsets()[-1]) - {"plan.json"})
    with pytest.raises(PlanfeedError, match="Damage in .*steps.npy"):
        Loader("mixed", **RANK).load_state_dict(batches[2][2])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version"), [("skipped.npy", 1), ("skipped.npy", 2), ("excluded.list", 2)])
def test_an_audit_refuses_another_plans_list_and_training_needs_none(name, version):
    data = write_data("x.jsonl", Random(0))
    for number, folder in enumerate("ab"):
        stages = [{"steps": 2, "exclude": [{"file": data, "records": [number]}]}]
        shape = {"seq_len": 8, "global_batch_size": 4, "packing": "none", "skip_steps": [[0, 1]]}
        plan(folder, sources={"x": data}, seed=number, stages=stages, **shape)
        if version == 1:
            to_version_1(folder)
    mix([name])
    answer = call("locate", "mixed", "--file", data, "--json")
    assert (answer.code, f"{name} is damaged" in answer.err) == (2, True)
    assert name in json.loads(call("verify", "mixed", "--json").out)["faults"][0]["message"]
    Path("mixed", name).unlink()
    assert outcome_of("mixed") == outcome_of("a")
