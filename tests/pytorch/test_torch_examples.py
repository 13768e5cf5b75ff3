"""The PyTorch examples, run as their docstrings say."""

import math

import pytest
from support.ranks import example


def losses(output):
    """Each step's loss, and each validation's by the step before it."""
    found = {}
    for *label, _, loss in map(str.split, output.splitlines()):
        found[" ".join(label) if label[0] == "step" else f"after {next(reversed(found))}"] = float(loss)
    return found


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("uninterrupted"))
        example("make_plans.py")
        return losses(example("train.py", "--stop", 30))


def test_the_small_gpt_learns(uninterrupted):
    assert uninterrupted["step 0"] == pytest.approx(math.log(257), abs=0.5)
    assert uninterrupted["after step 29"] < uninterrupted["after step 24"] < 3.5


def test_a_run_that_is_stopped_and_started_again_has_the_same_losses(uninterrupted):
    example("make_plans.py")
    assert losses(example("train.py", "--stop", 25) + example("train.py", "--stop", 30)) == uninterrupted


def test_a_run_that_moves_from_dp2_to_dp1_to_dp2_x_tp2_has_the_same_losses(uninterrupted):
    example("make_plans.py")
    output = example("train_distributed.py", "--stop", 10, ranks=2)
    output += example("train_distributed.py", "--stop", 20, ranks=1)
    output += example("train_distributed.py", "--stop", 30, "--tp", 2, ranks=4)
    found = losses(output)
    assert len(output.splitlines()) == len(found) == len(uninterrupted) + 2  # two more validations
    assert {label: found[label] for label in uninterrupted} == pytest.approx(uninterrupted, abs=1e-4)
