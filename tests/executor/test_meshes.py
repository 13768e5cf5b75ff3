"""Who reads what: topology, launchers, balance and context splits."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from support import X, as_lists, numbered, plan_records, steps_of

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError, Topology

RECORDS = numbered([3, 5, 11, 2] * 20)
SHAPE = {"seq_len": 8, "global_batch_size": 8}


def test_topology_of_a_worked_example():
    topology = Topology.from_layout((2, 2, 2), ("pp", "dp", "tp"), range(8), 7)
    assert (topology.coordinate, topology.data_rank, topology.data_parallel_size) == ((1, 1, 1), 1, 2)
    assert topology.model_parallel_rank_groups == ((0, 1, 4, 5), (2, 3, 6, 7))
    assert topology.model_parallel_ranks == (2, 3, 6, 7)
    assert (topology.constructor_ranks, topology.constructor_rank, topology.is_constructor) == (
        (0, 2),
        2,
        False,
    )
    assert Topology.from_mesh({"pp": 2, "dp": 2, "tp": 2}, 7) == topology


def test_the_constructor_is_at_coordinate_zero_whatever_its_number():
    mesh = SimpleNamespace(mesh_shape=(2, 2), rank_list=[9, 4, 7, 1], mesh_dim_names=("dp", "tp"))
    assert Topology.from_mesh(mesh, 4).constructor_ranks == (9, 7)
    grid = SimpleNamespace(mesh=np.array([[9, 4], [7, 1]]), mesh_dim_names=("dp", "tp"))
    assert Topology.from_mesh(grid, 7).is_constructor


def test_named_data_dimensions_count_in_the_callers_order():
    mesh = {"dp_shard": 2, "tp": 2, "dp_replicate": 3}
    assert [Topology.from_mesh(mesh, rank).data_rank for rank in range(12)] == [0, 1, 2] * 2 + [3, 4, 5] * 2
    turned = [Topology.from_mesh(mesh, rank, ["dp_replicate", "dp_shard"]) for rank in range(12)]
    assert [each.data_rank for each in turned] == [0, 2, 4] * 2 + [1, 3, 5] * 2
    assert all(each.rank in each.model_parallel_ranks for each in turned)
    assert Topology.from_mesh({"tp": 2}, 1).model_parallel_rank_groups == ((0, 1),)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (((), (), [], 0), "empty"),
        (((2,), None, [0, 1], 0), "dimension names"),
        (((2,), ("dp", "tp"), [0, 1], 0), "dimension names"),
        (((True,), ("dp",), [0], 0), "whole number"),
        (((0,), ("dp",), [], 0), "at least 1"),
        (((1, 1), ("dp", "dp"), [0], 0), "duplicate"),
        (((2,), ("dp",), [0, 0], 0), "2 distinct ranks"),
        (((2,), ("dp",), [0], 0), "2 distinct ranks"),
        (((2,), ("dp",), [0, 1], 2), "Rank 2 is not in the mesh"),
        (((2,), ("dp",), [0, 1], 0, ["dp", "dp"]), "duplicate"),
        (((2,), ("dp",), [0, 1], 0, ["data"]), "which the mesh lacks"),
    ],
)
def test_a_wrong_layout_is_refused(layout, message):
    with pytest.raises(PlanfeedError, match=message):
        Topology.from_layout(*layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", [{"dp": 8}, {"dp": 4, "tp": 2}, {"dp": 2, "cp": 2, "pp": 2}, {"tp": 4, "dp": 2}]
)
def test_a_model_parallel_group_gets_the_same_rows_and_any_mesh_the_same_steps(mesh):
    plan_records(RECORDS, **SHAPE)
    groups = Loader("plan", mesh=mesh, rank=0).topology.model_parallel_rank_groups
    shares = [[steps_of(mesh=mesh, rank=rank) for rank in group] for group in groups]
    assert all(share == group[0] for group in shares for share in group)
    assert [
        [row for group in shares for row in group[0][step]] for step in range(len(shares[0][0]))
    ] == steps_of()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planned", "launcher", "arguments", "expected"),
    [
        (None, {}, {}, (0, 1)),
        ({"dp": 4}, {}, {}, (0, 1)),
        ({"dp": 4}, {}, {"rank": 3}, (3, 4)),
        (None, {"RANK": 1, "WORLD_SIZE": 2}, {}, (1, 2)),
        ({"dp_replicate": 2, "dp_shard": 2}, {"RANK": 5, "WORLD_SIZE": 8}, {}, (5, 8)),
        ({"dp": 2, "tp": 2}, {"RANK": 2, "WORLD_SIZE": 4}, {}, (1, 2)),
        ({"dp": 2, "tp": 2}, {"RANK": 7, "WORLD_SIZE": 8}, {"mesh": {"dp": 4, "tp": 2}}, (3, 4)),
        ({"dp": 2, "tp": 2}, {"RANK": 7, "WORLD_SIZE": 8}, {"data_rank": 0, "data_parallel_size": 8}, (0, 8)),
        (None, {}, {"rank": 1, "mesh": {"tp": 2}, "dp_dims": ()}, (0, 1)),
        (None, {}, {"rank": 1, "mesh": {"fsdp": 2}, "dp_dims": ["fsdp"]}, (1, 2)),
        ({"dp": 2, "tp": 2}, {"RANK": 0, "WORLD_SIZE": 8}, {}, "has 4 ranks, and the launcher started 8"),
        (None, {"RANK": 0, "WORLD_SIZE": 8}, {"mesh": {"dp": 4}}, "has 4 ranks, and the launcher started 8"),
        ({"dp": 2, "tp": 2}, {}, {}, "nothing says which this is"),
        (None, {"WORLD_SIZE": 2}, {}, "nothing says which this is"),
        (None, {"RANK": 1}, {}, "Rank 1 is not in the mesh"),
        (None, {"RANK": "one"}, {}, "The variable RANK"),
        (None, {}, {"rank": 1, "mesh": {"fsdp": 2}}, r"dp_dims=\(\)"),
        (None, {}, {"data_rank": 1}, "Pass both"),
        (None, {}, {"data_rank": 2, "data_parallel_size": 2}, "must be below"),
        (None, {"RANK": 0, "WORLD_SIZE": 3}, {}, 'fit the plan: 1, 2, 4, 8. Or pass uneven="pad"'),
    ],
)
def test_the_rank_comes_from_arguments_launcher_and_plan(planned, launcher, arguments, expected, monkeypatch):
    plan_records(RECORDS, mesh=planned, **SHAPE)
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    if isinstance(expected, str):
        with pytest.raises(PlanfeedError, match=expected):
            Loader("plan", **arguments)
    else:
        topology = Loader("plan", **arguments).topology
        assert (topology.data_rank, topology.data_parallel_size) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
@pytest.mark.filterwarnings("error")
def test_tasks_that_would_all_read_the_same_rows_are_warned_unless_they_asked_to(name, monkeypatch):
    plan_records(RECORDS, **SHAPE)
    monkeypatch.setenv(name, "1")
    steps = [batch.step for batch in Loader("plan")]
    monkeypatch.setenv(name, "8")
    with pytest.warns(UserWarning, match=f"{name} is 8, and nothing gives the loader a rank"):
        assert [batch.step for batch in Loader("plan")] == steps
    assert [batch.step for batch in Loader("plan", data_rank=0, data_parallel_size=1)] == steps


def test_the_planned_micro_batch_falls_to_a_divisor_of_the_share():
    plan_records(RECORDS, seq_len=8, global_batch_size=24, micro_batch_size=4)
    sizes = {
        ranks: Loader("plan", data_rank=0, data_parallel_size=ranks).shape_of(0)[0] for ranks in (1, 4, 12)
    }
    assert sizes == {1: 4, 4: 3, 12: 2}


def costs(ranks):
    """Attention cost as `[step, rank, micro_step]`, from the batches themselves."""
    loaders = [
        Loader("plan", data_rank=rank, data_parallel_size=ranks, outputs=["sequence_id"])
        for rank in range(ranks)
    ]
    table = [
        [sum((np.bincount(row[row >= 0]) ** 2).sum() for row in batch["sequence_id"]) for batch in loader]
        for loader in loaders
    ]
    return np.array(table).reshape(ranks, loaders[0].num_steps, -1).transpose(1, 0, 2)


def test_ranks_with_equal_tokens_get_equal_cost():
    for seed in range(6):
        plan_records([[1] * 8] * 2 + [[1]] * 16, seq_len=8, global_batch_size=4, mesh={"dp": 2}, seed=seed)
        assert costs(2).ravel().tolist() == [72, 72]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "micro_batch_size"), [(4, 6), (4, 1), (3, 2)])
def test_the_reported_imbalance_is_that_of_the_batches(ranks, micro_batch_size):
    random = Random(0)
    records = [[1] * min(200, int(random.lognormvariate(2.5, 1.1)) + 1) for _ in range(800)]
    config = {
        "seq_len": 64,
        "global_batch_size": 24,
        "micro_batch_size": micro_batch_size,
        "mesh": {"dp": ranks},
    }
    measured = {}
    for balance in (False, True):
        reported = plan_records(records, balance=balance, **config)["imbalance"]
        measured["after" if balance else "before"] = (
            costs(ranks).max(axis=1).sum() / costs(ranks).mean(axis=1).sum()
        )
    assert reported == pytest.approx(measured, abs=1e-4)
    assert measured["after"] - 1 < (measured["before"] - 1) / 2


def test_file_order_is_not_balanced():
    plan_records(RECORDS, "alone", shuffle=False, **SHAPE)
    plan_records(RECORDS, shuffle=False, mesh={"dp": 4}, **SHAPE)
    assert steps_of() == steps_of("alone")


def test_targets_are_shifted_before_the_context_split():
    plan_records(numbered([8]), seq_len=8, global_batch_size=1)
    batch = Loader("plan", mesh={"dp": 1, "cp": 2}, rank=0, context_split="zigzag").batch(0)
    assert as_lists(batch) == {
        "input_ids": [[1, 2, 7, 8]],
        "shift_labels": [[2, 3, 8, X]],
        "position_ids": [[0, 1, 6, 7]],
    }
    assert Loader("plan", mesh={"dp": 1, "cp": 2}, rank=0).batch(0)["input_ids"].shape == (1, 8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["contiguous", "zigzag", "zigzag_per_slice"])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("style", [{}, {"trim": True}, {"flatten": True}])
def test_the_context_pieces_put_together_are_the_whole_batch(kind, size, style):
    plan_records(RECORDS[:15], seq_len=48, align=24, global_batch_size=3, drop_last=False)
    names = ["input_ids", "shift_labels", "position_ids", "loss_mask", "cu_seqlens"]
    split = {"context_split": kind, "context_size": size, "outputs": names, **style}
    loaders = [Loader("plan", context_rank=rank, **split) for rank in range(size)]
    for whole, *pieces in zip(Loader("plan", outputs=names, **style), *loaders, strict=True):
        segments, places = whole.pop("cu_seqlens"), np.arange(whole["input_ids"].size)
        units = np.split(places, segments[1:-1] if kind == "zigzag_per_slice" else len(whole["input_ids"]))
        for rank, piece in enumerate(pieces):
            own = [rank] if kind == "contiguous" else [rank, 2 * size - 1 - rank]
            kept = np.concatenate([np.split(unit, size * len(own))[part] for unit in units for part in own])
            assert piece.pop("cu_seqlens").tolist() == segments.tolist()
            assert as_lists(piece) == {
                name: a.ravel()[kept].reshape(len(a), -1).tolist() for name, a in whole.items()
            }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"context_split": "zigzag", "context_rank": 0, "context_size": 2, "outputs": ["labels"]},
            "shift_labels",
        ),
        (
            {"context_split": "zigzag", "context_rank": 0, "context_size": 3},
            "seq_len 8. Make that a multiple of 6",
        ),
        ({"context_split": "zigzag_per_slice", "context_rank": 0, "context_size": 2}, "align 1"),
        ({"context_split": "zigzag", "context_rank": 2, "context_size": 2}, "must be below"),
        ({"context_split": "zigzag"}, "`cp` dimension"),
        ({"context_rank": 0, "context_size": 2}, "need context_split="),
    ],
)
def test_a_context_split_that_cannot_be_right_is_refused(arguments, message):
    plan_records(RECORDS, **SHAPE)
    with pytest.raises(PlanfeedError, match=message):
        Loader("plan", **arguments)


def test_a_dimension_that_may_have_been_meant_for_data_is_warned_of(recwarn):
    mesh = {"dp_replicate": 2, "fsdp": 4}
    with pytest.warns(UserWarning, match="4 ranks along the mesh's dimension 'fsdp' get the same rows"):
        plan_records(numbered([4] * 16), seq_len=4, global_batch_size=8, mesh=mesh)
    with pytest.warns(UserWarning, match="'fsdp' get the same rows"):
        Loader("plan", rank=1)
    Loader("plan", rank=1, dp_dims=["dp_replicate"])
    Loader("plan", rank=1, mesh={"dp": 2, "tp": 2, "pp": 2, "fsdp": 1})
    assert not recwarn


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_no_batch_has_more_than_max_slices(micro_batch_size):
    plan_records(numbered([8, 2, 2, 2, 2, 3, 5, 8] * 8), seq_len=8, global_batch_size=4)
    fullest_row = max(len(row) for step in steps_of() for row in step)
    loader = Loader("plan", micro_batch_size=micro_batch_size, outputs=["record_ids"])
    assert loader.max_slices == fullest_row * micro_batch_size
    assert max(len(batch["record_ids"]) for batch in loader) <= loader.max_slices
