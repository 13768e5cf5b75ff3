"""The check that a model keeps packed records apart, against what the model does with a real batch."""

import warnings

import pytest
import torch
import transformers
from support import plan_records, steps_of
from tiny_runs import SHAPE, loss_one_by_one, make_plans, records, tiny, trainer_for

from planfeed.executor.torch import TorchLoader
from planfeed.executor.transformers import keeps_records_apart

LEAKY = {"bloom": {}, "mpt": {}, "mamba": {"state_size": 4}}
# Which of these keep records apart depends on the release of transformers.
OTHERS = {
    "llama": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2},
}


@pytest.fixture(autouse=True)
def plans(in_own_folder):
    make_plans()


def model_of(kind, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **(LEAKY | OTHERS)[kind], **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_passes_just_if_a_packed_batch_has_the_loss_of_its_records(kind):
    model = model_of(kind, initializer_range=0.3, init_std=0.3)
    packed = model(**TorchLoader("plan", trainer="transformers").nth(0)).loss
    is_right = bool(abs(packed - loss_one_by_one(model, steps_of()[0])) < 1e-5)
    assert keeps_records_apart(model) == keeps_records_apart(model.bfloat16()) == is_right
    assert is_right or kind not in ("llama", "mixtral")


@pytest.mark.parametrize("kind", LEAKY)
def test_the_trainer_warns_of_a_model_that_lets_records_see_each_other(kind):
    if kind == "bloom" and transformers.__version__.startswith("4."):
        pytest.skip("This BLOOM raises an error for a packed batch's keys.")
    with pytest.warns(UserWarning, match="does not keep packed records apart.*`packing: none`"):
        trainer_for(model_of(kind), max_steps=1, save_strategy="no").train()


def train_without_a_warning(model, **settings):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*packed records")
        assert trainer_for(model, max_steps=1, save_strategy="no", **settings).train().global_step == 1


def test_a_model_that_passes_gets_no_warning_and_nor_does_the_remedy():
    train_without_a_warning(tiny())
    plan_records(records(50), packing="none", **SHAPE)
    one_row = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    train_without_a_warning(model_of("mamba"), gradient_accumulation_steps=8, **one_row)


def test_the_check_leaves_modes_gradients_and_random_numbers_alone():
    model = model_of("llama", attention_dropout=0.5).train()
    model.lm_head.eval()
    before = torch.get_rng_state()
    assert keeps_records_apart(model)
    assert [module for module in model.modules() if not module.training] == [model.lm_head]
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), before)
