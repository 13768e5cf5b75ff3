"""Outputs, position and resuming."""

import copy
import gc
import itertools
import json
import multiprocessing
import pickle
import threading
import time

import numpy as np
import pytest
from support import X, as_lists, numbered, plan_records, run_python, steps_of, tokens_in

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError

EXAMPLE = {
    "input_ids": [[5, 6, 7, 8, 9, 0, 0]],
    "labels": [[X, 6, 7, X, 9, X, X]],
    "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
    "shift_labels": [[6, 7, X, 9, X, X, X]],
    "loss_mask": [[1, 1, 0, 1, 0, 0, 0]],
    "attention_mask": [[1, 1, 1, 1, 1, 0, 0]],
    "sequence_id": [[0, 0, 0, 1, 1, -1, -1]],
    "cu_seqlens": [0, 3, 5, 7],
    "max_seqlen": 3,
    "source_id": [0],
}


@pytest.fixture
def example():
    plan_records([[5, 6, 7], [8, 9]], seq_len=7, global_batch_size=1, shuffle=False)


@pytest.fixture
def fifty_steps():
    plan_records(
        numbered([3, 5, 11, 2] * 90),
        seq_len=8,
        global_batch_size=8,
        micro_batch_size=2,
        stages=[{"steps": 50}],
    )


def contents(batches):
    return [(batch.step, batch.micro_step, as_lists(batch)) for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int64", np.int32])
def test_every_output_of_a_worked_example(example, dtype):
    batch = Loader("plan", outputs=EXAMPLE, dtype=dtype).batch(0)
    assert as_lists(batch) == EXAMPLE
    special = {"loss_mask": np.float32, "cu_seqlens": np.int32, "max_seqlen": np.int32}
    assert {name: array.dtype for name, array in batch.items()} == dict.fromkeys(EXAMPLE, dtype) | special
    assert list(Loader("plan").batch(0)) == ["input_ids", "labels", "position_ids"]
    for name, expected in EXAMPLE.items():
        assert as_lists(Loader("plan", outputs=[name]).batch(0)) == {name: expected}


def test_the_loss_mask_does_not_depend_on_the_ignore_index(example):
    batch = Loader("plan", outputs=["labels", "loss_mask"], ignore_index=6).batch(0)
    assert as_lists(batch) == {"labels": [[6, 6, 7, 6, 9, 6, 6]], "loss_mask": EXAMPLE["loss_mask"]}


def test_padding_on_the_left(example):
    batch = Loader("plan", outputs=["input_ids", "shift_labels", "position_ids"], padding_side="left").batch(
        0
    )
    assert list(as_lists(batch).values()) == [
        [[0, 0, 5, 6, 7, 8, 9]],
        [[X, X, 6, 7, X, 9, X]],
        [[0, 1, 0, 1, 2, 0, 1]],
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_trim_cuts_to_the_longest_row_in_multiples_of_8(side):
    records = numbered([3, 8, 9, 1, 19, 2, 4])
    plan_records(records, seq_len=20, global_batch_size=2, packing="none", shuffle=False, drop_last=False)
    options = {"padding_side": side, "outputs": ["input_ids", "labels", "attention_mask"]}
    for whole, trimmed, width in zip(
        Loader("plan", **options), Loader("plan", trim=True, **options), [8, 16, 20, 8], strict=True
    ):
        columns = slice(-width, None) if side == "left" else slice(width)
        assert as_lists(trimmed) == {name: array[:, columns].tolist() for name, array in whole.items()}


def test_flatten_gives_one_row_without_padding():
    plan_records([[1, 2, 3], [4, 5]], seq_len=4, global_batch_size=6, shuffle=False, drop_last=False)
    names = ["input_ids", "labels", "position_ids", "seq_idx", "cu_seq_lens_q", "max_length_k"]
    full, empty = Loader("plan", flatten=True, outputs=names, micro_batch_size=3)
    expected = [[[1, 2, 3, 4, 5]], [[X, 2, 3, X, 5]], [[0, 1, 2, 0, 1]], [[0, 0, 0, 1, 1]], [0, 3, 5], 3]
    assert list(as_lists(full).values()) == expected
    assert (type(full["max_length_k"]), full["seq_idx"].dtype) == (int, np.int32)
    assert (empty["input_ids"].tolist(), empty["labels"].tolist()) == ([[0]], [[X]])


def test_batches_are_the_callers_to_keep(fifty_steps):
    loader = Loader("plan")
    expected, kept = contents(loader), list(loader)
    for array in loader.batch(0).values():
        array[:] = -1
    loader.close()
    del loader
    gc.collect()
    assert contents(kept) == expected


def test_any_batch_can_be_asked_for_without_moving(fifty_steps):
    loader = Loader("plan", data_rank=1, data_parallel_size=2)
    batches, state = contents(loader), loader.state_dict()
    assert (len(loader), loader.num_steps, len(batches)) == (100, 50, 100)
    assert contents([loader.batch(37, 1), loader.nth(75), loader.batch(0)]) == [
        batches[75],
        batches[75],
        batches[0],
    ]
    assert loader.state_dict() == state


def test_loops_begin_at_the_start_point_as_with_a_list(fifty_steps):
    loader = Loader("plan", micro_batch_size=8)
    loader.seek(47)
    assert [next(iter(loader)).step for _ in range(2)] == [47, 47]
    assert [batch.step for batch in loader] == [47, 48, 49]
    assert loader.state_dict()["step"] == 50
    assert [batch.step for batch in loader] == list(range(50))


@pytest.mark.parametrize("pause", [0, 0.002])
def test_a_seek_moves_the_running_loop(fifty_steps, pause):
    loader, seen = Loader("plan", micro_batch_size=8), []
    for batch in loader:
        time.sleep(pause)  # long enough for batches to be built ahead
        assert as_lists(batch) == as_lists(loader.batch(batch.step))
        seen.append(batch.step)
        if len(seen) in (3, 5):
            loader.seek(1 if len(seen) == 3 else 48)
    assert seen == [0, 1, 2, 1, 2, 48, 49]


@pytest.mark.slow
def test_resuming_after_any_batch_loses_and_repeats_nothing(fifty_steps):
    loader = Loader("plan", data_rank=1, data_parallel_size=2)
    states, whole = [saved(loader)], []
    for batch in loader:
        states.append(saved(loader))
        whole += contents([batch])
    for cut, state in enumerate(states):
        resumed = Loader("plan", data_rank=1, data_parallel_size=2)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert contents(resumed) == whole[cut:]


def test_the_second_resume_goes_to_the_right_place(fifty_steps):
    state = Loader("plan").state_dict()
    for steps in (30, 10):
        loader = Loader("plan", micro_batch_size=8)
        loader.load_state_dict(state)
        list(itertools.islice(loader, steps))
        state = saved(loader)
    loader = Loader("plan")
    loader.load_state_dict(state)
    assert next(iter(loader)).step == 40


def test_the_state_is_the_same_on_all_ranks_and_resumes_on_any_number(fifty_steps):
    loaders = [Loader("plan", data_rank=rank, data_parallel_size=4) for rank in range(4)]
    for loader in loaders:
        list(itertools.islice(loader, 5))
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    assert len(state) < 100
    for ranks in (1, 2, 8):
        tokens = []
        for rank in range(ranks):
            loader = Loader("plan", data_rank=rank, data_parallel_size=ranks)
            loader.load_state_dict(json.loads(state))
            for batch in itertools.takewhile(lambda batch: batch.step == 5, loader):
                tokens += batch["input_ids"][batch["input_ids"] > 0].tolist()
        assert tokens == tokens_in(steps_of()[5])


def test_a_state_from_inside_a_step_needs_the_same_deal(fifty_steps):
    states = [Loader("plan", data_rank=rank, data_parallel_size=2).state_dict(after=7) for rank in range(2)]
    assert states[0] == states[1]
    config = {"seq_len": 8, "global_batch_size": 8, "micro_batch_size": 2, "stages": [{"steps": 50}]}
    plan_records(numbered([3, 5, 11, 2] * 90), "balanced", mesh={"dp": 2}, **config)
    two = {"data_rank": 0, "data_parallel_size": 2}
    for other in (Loader("plan"), Loader("plan", micro_batch_size=1, **two), Loader("balanced", **two)):
        with pytest.raises(PlanfeedError, match=r"inside step 3.*seek\(3\)"):
            other.load_state_dict(states[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"digest": "0" * 16}, "other steps before step 2"),
        ({"step": 51}, "this plan has 50 steps"),
        ({"step": -1}, "this plan has 50 steps"),
        ({"step": "2"}, "not a state"),
        ({"version": 2}, "version 2"),
    ],
)
def test_a_wrong_state_is_refused_and_moves_nothing(fifty_steps, change, message):
    loader = Loader("plan")
    with pytest.raises(PlanfeedError, match=message):
        loader.load_state_dict(loader.state_dict(after=8) | change)
    assert next(iter(loader)).step == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Loader("nowhere"), "nowhere is not a plan"),
        (lambda: Loader("plan", outputs=["label"]), "Did you mean 'labels'"),
        (lambda: Loader("plan", dtype="float32"), "int64 or int32"),
        (lambda: Loader("plan", dtype="int32", ignore_index=2**40), "fits int32"),
        (lambda: Loader("plan", io="mapped"), "mmap, read"),
        (lambda: Loader("plan", micro_batch_size=3), "These do: 1, 2, 4, 8"),
        (lambda: Loader("plan", flatten=True, trim=True), "trim= does not apply"),
        (lambda: Loader("plan").batch(50), "no step 50: they go from 0 to 49"),
        (lambda: Loader("plan").batch(-1), "at least 0"),
        (lambda: Loader("plan").batch(0, 4), "no micro_step 4"),
        (lambda: Loader("plan").seek(51), "no step 51"),
        (lambda: Loader("plan").seek(stage="anneal"), "choices are: stage0"),
        (lambda: Loader("plan").seek(), "one of a step"),
    ],
)
def test_a_wrong_argument_is_explained(fifty_steps, call, message):
    with pytest.raises(PlanfeedError, match=message):
        call()


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name.startswith("planfeed")]


def test_the_background_thread_ends_with_its_loop(fifty_steps):
    for batch in Loader("plan"):
        assert prefetching()
        if batch.step == 1:
            break
    assert not prefetching()
    for _ in itertools.islice(Loader("plan", prefetch=0), 3):
        assert not prefetching()


def test_threads_may_share_a_loader(fifty_steps):
    loader, results = Loader("plan", max_open_shards=1), []
    threads = [threading.Thread(target=lambda: results.append(contents(loader))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [contents(Loader("plan"))] * 4


def test_a_loader_pickles_without_its_data(fifty_steps):
    loader = Loader("plan", data_rank=1, data_parallel_size=2, dtype="int32")
    loader.seek(48)
    batch = loader.batch(0)
    assert len(pickle.dumps(loader)) < 3000
    assert contents(pickle.loads(pickle.dumps(loader))) == contents(copy.deepcopy(loader)) == contents(loader)
    assert vars(pickle.loads(pickle.dumps(batch))) == vars(batch)


@pytest.mark.parametrize("change", [{"shuffle": True}, {"global_batch_size": 4}, {"pad_id": 7}])
def test_a_pickled_loader_refuses_a_plan_that_was_replaced(change):
    """The last two leave every row as it was."""
    config = {"seq_len": 8, "global_batch_size": 2, "packing": "none", "shuffle": False}
    plan_records(numbered([3, 5] * 4), **config)
    pickled = pickle.dumps(Loader("plan"))
    plan_records(numbered([3, 5] * 4), **config | change)
    with pytest.raises(PlanfeedError, match="replaced by another plan"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("io", ["mmap", "read"])
def test_a_running_loop_survives_a_fork(fifty_steps, io):
    batches, context = iter(Loader("plan", io=io)), multiprocessing.get_context("fork")
    next(batches)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(contents(batches)), daemon=True)
    child.start()
    assert ours.poll(120)
    assert ours.recv() == contents(batches) == contents(Loader("plan"))[1:]
    child.join()


@pytest.mark.slow
def test_a_fork_while_another_thread_loads_a_kernel_leaves_the_child_able_to(fifty_steps):
    program = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
from planfeed.executor import Loader

def load():
    with global_compiler_lock:
        is_loading.set()
        time.sleep(0.5)

loader, is_loading = Loader("plan"), threading.Event()
threading.Thread(target=load).start()
is_loading.wait()
if not os.fork():
    signal.alarm(300)
    print(loader.batch(3).step, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(program) == "3\n"
