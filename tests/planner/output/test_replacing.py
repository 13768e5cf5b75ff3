"""Whenever a forced command is killed, its output is the old plan or the new one."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest
from support import numbered, steps_of, write_jsonl, write_tokens
from support.commands import call

from planfeed.formats import PlanfeedError
from planfeed.formats.storage import atomic as disk

COMMANDS = {
    "plan": lambda seed: ["plan", "run.json", "--seed", seed, "-o", "out", "--force"],
    "bake": lambda seed: ["bake", f"plan{seed}", "-o", "out", "--workers", 1, "--force"],
}


@pytest.fixture
def plans():
    """The steps of two plans."""
    files = write_tokens("a.jsonl", numbered([4] * 12))
    write_jsonl("run.json", [{"seq_len": 4, "global_batch_size": 2, "sources": {"a": files}}])
    for seed in 0, 1:
        assert call("plan", "run.json", "--seed", seed, "-o", f"plan{seed}").code == 0
    return steps_of("plan0"), steps_of("plan1")


def leftovers():
    return {path.name for path in Path().iterdir()} - {".planfeed", "a.jsonl", "run.json", "plan0", "plan1"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="Others cannot exchange two names.")
@pytest.mark.parametrize("command", COMMANDS)
def test_the_output_is_a_whole_plan_after_each_change_to_the_disk(plans, monkeypatch, command):
    assert call(*COMMANDS[command](0)).code == 0
    seen = []

    def looking_after(change):
        def changed(*arguments, **keywords):
            change(*arguments, **keywords)
            try:
                seen.append(plans.index(steps_of("out")))
            except PlanfeedError as error:
                seen.append(str(error))

        return changed

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink":
            patch.setattr(os, name, looking_after(getattr(os, name)))
        assert call(*COMMANDS[command](1)).code == 0
    assert set(seen) - {0} == {1}
    assert leftovers() == {"out"}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_system_that_can_neither_exchange_names_nor_sync_folders_will_do(plans, monkeypatch, command):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(disk, "_exchange", lambda a, b: False)
    for seed in 0, 1:
        assert call(*COMMANDS[command](seed)).code == 0
        assert steps_of("out") == plans[seed]
    assert leftovers() == {"out"}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_failure_to_write_leaves_the_old_plan(plans, monkeypatch, command):
    def fsync(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    assert call(*COMMANDS[command](0)).code == 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "Input/output error" in call(*COMMANDS[command](1)).err
    assert steps_of("out") == plans[0]
    assert call(*COMMANDS[command](1)).code == 0
    assert (steps_of("out"), leftovers()) == (plans[1], {"out"})
