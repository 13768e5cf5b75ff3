"""TorchLoader on real ranks."""

import shutil

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import numbered, plan, plan_records, write_tokens
from support.commands import call
from support.ranks import described, on_ranks
from torch.utils.data import DataLoader

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

DP_TP = {"dp": 2, "tp": 2}
RECORDS = numbered([3, 5, 8, 2, 6, 7] * 20)


@pytest.fixture(autouse=True)
def two_stages(in_own_folder):
    stages = [{"steps": 3}, {"steps": 3, "seq_len": 16, "global_batch_size": 8}]
    plan_records(RECORDS, seq_len=8, global_batch_size=4, micro_batch_size=1, mix={"data": 1}, stages=stages)


def refusal(action):
    with pytest.raises(PlanfeedError) as caught:
        action()
    return str(caught.value)


BROADCASTS = [
    # The mesh, the ranks that may read, and other options.
    (DP_TP, [0, 2], {"device": "cpu"}),
    ({"tp": 2, "dp": 2}, [0, 1], {"trainer": "transformers"}),
    ({"dp": 1, "pp": 2, "tp": 2}, [0], {"trim": True, "outputs": ["loss_mask", "cu_seqlens", "max_seqlen"]}),
    ({"dp": 1, "cp": 2, "tp": 2}, [0, 2], {"context_split": "zigzag"}),
    ({"dp": 4}, [0, 1, 2, 3], {}),
]


def receive_broadcasts():
    received = []
    for sizes, readers, options in BROADCASTS:
        mesh = dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        store = None if dist.get_rank() in readers else "nowhere"
        loader = TorchLoader("plan", mesh=mesh, broadcast=True, store=store, **options)
        received.append((described(loader), loader.state_dict()))
    return received


def test_ranks_that_cannot_reach_the_data_get_by_broadcast_what_they_would_have_read():
    for rank, received in enumerate(on_ranks(4, receive_broadcasts)):
        for (mesh, _, options), (batches, state) in zip(BROADCASTS, received, strict=True):
            alone = TorchLoader("plan", mesh=mesh, rank=rank, **options)
            assert batches == described(alone)
            assert state == alone.state_dict()


def fail_to_broadcast():
    rank, mesh = dist.get_rank(), {"dp": 1, "tp": 2}
    lost = TorchLoader("plan", mesh=mesh, broadcast=True, store="nowhere" if rank == 0 else None)
    astray = TorchLoader("plan", mesh=mesh, broadcast=True)
    astray.seek(rank)
    other = TorchLoader("other" if rank else "plan", mesh=mesh, broadcast=True)
    unlike = [astray, other]
    for options in {"micro_batch_size": 2}, {"outputs": ["input_ids"]}, {"ignore_index": -1}:
        unlike.append(TorchLoader("plan", mesh=mesh, broadcast=True, **(options if rank else {})))
    return [
        refusal(lambda: next(iter(lost))),
        refusal(lambda: TorchLoader("plan", data_rank=0, data_parallel_size=4, broadcast=True)),
        *(refusal(iter(each).__next__) if rank else next(iter(each)).step for each in unlike),
    ]


def test_a_broadcast_that_would_be_wrong_or_would_hang_is_an_error():
    plan("other", sources={"data": write_tokens("other.jsonl", RECORDS)}, seq_len=8, global_batch_size=2)
    constructor, member = on_ranks(2, fail_to_broadcast)
    for lost, partial, *_ in (constructor, member):
        assert "nowhere" in lost
        assert "needs the mesh of the whole job" in partial
    assert "Rank 1 has batch 4, and rank 0, which reads for it, has 0." in member[2]
    named = [Loader("other").fingerprint, "count of batches 18,", "outputs ('input_ids',)", "ignore_index -1"]
    assert [name in message for name, message in zip(named, member[3:], strict=True)] == [True] * 4


def trace_what_arrives():
    trace = "trace" if dist.get_rank() else None
    list(TorchLoader("plan", mesh={"dp": 1, "tp": 2}, broadcast=True, trace=trace))


def test_a_rank_traces_what_it_receives_though_the_sender_does_not():
    on_ranks(2, trace_what_arrives)
    list(Loader("plan", mesh={"dp": 1, "tp": 2}, rank=0, trace="trace"))
    assert call("verify", "plan", "--trace", "trace").code == 0


def loop_over_early(early, told):
    workers = DataLoader(early, batch_size=None, num_workers=1, multiprocessing_context="fork")
    return refusal(lambda: iter(early)), refusal(lambda: list(workers)), described(told)


def test_a_loader_that_was_made_before_the_ranks_does_not_give_them_all_the_same_rows():
    told = TorchLoader("plan", data_rank=0, data_parallel_size=1)
    for *messages, batches in on_ranks(2, loop_over_early, TorchLoader("plan"), told):
        assert ["before this process was one of 2 ranks" in each for each in messages] == [True, True]
        assert batches == described(Loader("plan"))


def test_broadcast_needs_a_process_group_unless_the_rank_is_alone():
    assert described(TorchLoader("plan", broadcast=True)) == described(Loader("plan"))
    with pytest.raises(PlanfeedError, match="init_process_group"):
        TorchLoader("plan", mesh=DP_TP, rank=0, broadcast=True)


def go_on(mesh, steps):
    loader, seen = TorchLoader("plan", mesh=mesh, broadcast=True, device="cpu"), []
    dcp.load({"data": loader}, checkpoint_id="before")
    for batch in loader:
        seen.append(batch)
        if batch.ends_step and batch.step + 1 == steps:
            break
    dcp.save({"data": loader}, checkpoint_id="after")
    return described(seen)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_carries_the_position_from_mesh_to_mesh():
    dcp.save({"data": Loader("plan")}, checkpoint_id="before")
    for mesh, ranks, first, last in [({"dp": 4}, 4, 0, 2), ({"dp": 1}, 1, 2, 4), (DP_TP, 4, 4, 6)]:
        for rank, seen in enumerate(on_ranks(ranks, go_on, mesh, last)):
            whole = Loader("plan", mesh=mesh, rank=rank)
            assert seen == described(batch for batch in whole if first <= batch.step < last)
        shutil.rmtree("before")
        shutil.move("after", "before")


def test_a_broadcast_never_guesses_who_has_which_piece_of_the_context():
    piece = {"context_split": "zigzag", "context_rank": 0, "context_size": 2}
    with pytest.raises(PlanfeedError, match="Give the mesh a `cp`"):
        TorchLoader("plan", mesh=DP_TP, rank=0, broadcast=True, **piece)
