"""How kernels are compiled and cached, and how they read ahead."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import COMMAND, numbered, plan, plan_records, run_python, write_megatron_index, write_tokens

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError
from planfeed.formats.plan.directory import read_manifest
from planfeed.formats.storage.checked_json import write_checked_json


def write_function(name, decorator, result, needs=None):
    imports = f"from planfeed.formats.common.jit import {decorator}\n" + (
        f"from {needs} import {needs}\n" if needs else ""
    )
    Path(f"{name}.py").write_text(f"{imports}@{decorator}\ndef {name}(x):\n    return {result}\n")


def result_and_cache_hits(argument="1", first="pass", **environment):
    """Call the kernel `top` in a new process."""
    code = f"{first}; from top import top; print(top({argument}), top.stats.cache_hits.total())"
    environment |= {"NUMBA_CACHE_DIR": os.path.abspath("cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    return tuple(map(int, run_python(code, environment).split()))


@pytest.mark.slow
@pytest.mark.parametrize("decorator", ["kernel", "lean_kernel"])
def test_a_cached_kernel_follows_a_change_in_a_helper_of_its_helper(decorator):
    write_function("top", decorator, "middle(x) + 1", needs="middle")
    write_function("middle", "helper", "bottom(x) * 2", needs="bottom")
    write_function("bottom", "helper", "x + 1")
    assert [result_and_cache_hits(), result_and_cache_hits()] == [(5, 0), (5, 1)]
    write_function("bottom", "helper", "x + 100")
    assert result_and_cache_hits() == (203, 0)


@pytest.mark.slow
def test_a_cached_kernel_follows_a_change_in_an_imported_constant_or_in_the_fields_of_an_argument():
    def call(step, fields):
        Path("step.py").write_text(f"step = {step}")
        Path("pair.py").write_text(f"import collections; Pair = collections.namedtuple('Pair', {fields!r})")
        return result_and_cache_hits("Pair(1, 2)", first="from pair import Pair")

    write_function("top", "lean_kernel", "x.a + step", needs="step")
    assert [call(10, "a b"), call(20, "a b"), call(20, "b a")] == [(11, 0), (21, 0), (22, 0)]


@pytest.mark.slow
def test_a_cached_kernel_is_not_used_on_a_cpu_with_other_features():
    write_function("top", "lean_kernel", "x + 1")
    result_and_cache_hits()
    assert result_and_cache_hits(NUMBA_CPU_FEATURES="") == (2, 0)
    assert len(list(Path("cache").rglob("*.nbi"))) == 2


@pytest.mark.slow
def test_a_save_that_fails_halfway_does_not_bring_back_the_old_kernel():
    write_function("top", "lean_kernel", "x + 1")
    result_and_cache_hits()
    write_function("top", "lean_kernel", "x + 2")
    room_for_the_index_alone = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    assert result_and_cache_hits(first=room_for_the_index_alone) == (3, 0)
    assert [len(list(Path("cache").rglob(pattern))) for pattern in ("*.nbi", "*.nbc")] == [2, 1]
    assert result_and_cache_hits() == (3, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "kept_bytes"), [("*.nbi", 0), ("*.nbc", 500)])
def test_a_damaged_cache_is_a_miss_and_is_then_mended(pattern, kept_bytes):
    write_function("top", "lean_kernel", "x + 1")
    result_and_cache_hits()
    (path,) = Path("cache").rglob(pattern)
    os.truncate(path, kept_bytes)
    assert [result_and_cache_hits(), result_and_cache_hits()] == [(2, 0), (2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("kernels_done", [1, 3])
def test_ctrl_c_during_the_first_compile_ends_the_command_cleanly(kernels_done):
    data = write_tokens("data.jsonl", numbered([3, 5] * 4))
    planner = subprocess.Popen(
        [*COMMAND, "plan", data, "--seq-len", "8", "--global-batch-size", "2", "-o", "plan"],
        env=os.environ | {"NUMBA_CACHE_DIR": os.path.abspath("cache")},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )
    while len(list(Path("cache").rglob("*.nbc"))) < kernels_done:
        assert planner.poll() is None
        time.sleep(0.01)
    planner.send_signal(signal.SIGINT)
    message = planner.communicate()[1].strip()
    assert (planner.returncode, message.count("\n")) == (130, 0)
    assert message.startswith("Interrupted")


def test_slices_that_overflow_their_row_are_refused():
    plan_records(numbered([3, 5] * 4), seq_len=8, global_batch_size=2)
    manifest = read_manifest("plan")
    stages = [msgspec.structs.replace(stage, align=4) for stage in manifest.stages]
    write_checked_json(Path("plan/plan.json"), msgspec.structs.replace(manifest, stages=stages))
    with pytest.raises(PlanfeedError, match="Damage in .*: row 0 "):
        Loader("plan").batch(0)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="empties the page cache")
def test_a_loop_over_cold_data_reads_ahead_and_little_else():
    records, tokens = 2000, 2048  # Each record is one page.
    np.ones(records * tokens, "<u2").tofile("data.bin")
    index = write_megatron_index("data", [tokens] * records, [1] * records)
    plan(sources={"data": index}, seq_len=tokens, global_batch_size=4)

    def waits_and_pages_read(read):
        with open("data.bin", "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF)
        with Loader("plan", prefetch=0) as loader:
            read(loader)
        after = resource.getrusage(resource.RUSAGE_SELF)
        return after.ru_majflt - before.ru_majflt, (after.ru_inblock - before.ru_inblock) / 8

    if waits_and_pages_read(lambda loader: [loader.nth(n) for n in range(len(loader))])[0] < 0.9 * records:
        pytest.skip("this file system does not read from a disk, a page at a time")
    waits_and_pages_read(list)  # Loading a kernel may read from the disk too.
    waits, pages = waits_and_pages_read(list)
    assert waits < records / 4
    assert pages < 1.5 * records
