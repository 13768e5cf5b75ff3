"""TRL's trainers and peft on plans, against losses that are worked out one record or pair at a time."""

import copy
import random
import warnings
from types import SimpleNamespace

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from support import plan, steps_of, write_jsonl, write_tokens
from support.ranks import on_ranks
from tiny_runs import (
    SHAPE,
    arguments,
    assert_alike,
    joined,
    loss_one_by_one,
    make_plans,
    records,
    tiny,
    trained,
    trained_one_by_one,
)

from planfeed.executor.transformers import PlanTrainer, with_plan
from planfeed.executor.transformers.source_losses import SourceLosses
from planfeed.formats import PlanfeedError

PAD, EOS = 48, 49
PAIRS_A_STEP = 8


@pytest.fixture(autouse=True)
def plans(in_own_folder):
    """The plans of tokens, and in `model` a Llama whose tokenizer reads each number as that token."""
    make_plans()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(50)}, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": f"<{PAD}>", "eos_token": f"<{EOS}>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained("model")
    tiny().save_pretrained("model")


def rows_in(steps):
    return [row for step in steps for row in step]


def sft(model="model", keywords=None, **settings):
    keywords = {"plan": "plan", "eval_plan": "val"} | (keywords or {})
    return with_plan(trl.SFTTrainer)(model, arguments(trl.SFTConfig, **settings), **keywords)


def assert_follows_and_resumes(make_trainer, expected):
    assert_alike(trained(make_trainer()), expected)
    make_trainer(max_steps=2).train()
    assert_alike(trained(make_trainer(), "run/checkpoint-2"), expected)


def test_sft_follows_the_oracle_and_resumes():
    assert_follows_and_resumes(sft, trained_one_by_one(tiny()))


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_a_lora_adapter_follows_the_oracle_and_resumes(kind):
    def make_trainer(**settings):
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
        if kind == "sft":
            return sft(keywords={"peft_config": lora}, **settings)
        return PlanTrainer(
            peft.get_peft_model(tiny(), lora), arguments(**settings), plan="plan", eval_plan="val"
        )

    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.load_state_dict(make_trainer().model.state_dict())
    assert_follows_and_resumes(make_trainer, trained_one_by_one(model))


def test_a_models_name_and_a_plan_are_enough():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The plan has decided")
        with pytest.MonkeyPatch.context() as patch:  # TRL's defaults ask for a GPU.
            patch.setattr(trl.trainer.sft_trainer, "SFTConfig", CpuConfig)
            trainer = with_plan(trl.SFTTrainer)("model", plan="plan")
    assert trainer.train().global_step == len(steps_of())


class CpuConfig(trl.SFTConfig):
    def __init__(self, folder):
        super().__init__(folder, use_cpu=True, bf16=False, report_to="none")


def test_sft_evaluates_plans_beside_a_data_set_that_it_tokenizes():
    texts = datasets.Dataset.from_dict({"text": ["<1> <2> <3>"]})
    trainer = sft(keywords={"eval_plan": None, "eval_dataset": {"plan": "val", "texts": texts}})
    metrics = trainer.evaluate()
    assert_alike(metrics["eval_plan_loss"], loss_one_by_one(tiny(), rows_in(steps_of("val"))).item())
    assert_alike(metrics["eval_texts_loss"], loss_one_by_one(tiny(), [[[1, 2, 3, EOS]]]).item())
    assert trainer.evaluate({"again": "val"})["eval_again_loss"] == metrics["eval_plan_loss"]


def test_sft_evaluates_a_mixture_of_experts_before_any_training():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained("model")
    trainer = sft(router_aux_loss_coef=1e-9)
    expected = loss_one_by_one(trainer.model, rows_in(steps_of("val"))).item()
    assert_alike(trainer.evaluate()["eval_loss"], expected)


def test_settings_that_the_plan_overrides_are_named():
    settings = {"packing": True, "max_length": 8, "assistant_only_loss": True}
    message = "batches: assistant_only_loss .*, formatting_func .*, max_length .see `seq_len`., packing "
    with pytest.warns(UserWarning, match=message):
        trainer = sft(
            keywords={"formatting_func": str}, dataset_kwargs={"skip_prepare_dataset": True}, **settings
        )
    assert trainer.args.assistant_only_loss
    assert_alike(trained(trainer), trained_one_by_one(tiny()))


def plan_two_sources():
    """Tokens tell the source: those of `low` are below 25."""
    low, high = ([[token % 25 + first for token in each] for each in records(25, first)] for first in (0, 25))
    sources = {"low": write_tokens("low.jsonl", low), "high": write_tokens("high.jsonl", high)}
    plan(sources=sources, stages={"steps": 4, "mix": {"low": 1, "high": 1}}, **SHAPE)


def losses_by_source(rows, prefix):
    by_source = {}
    for row in filter(None, rows):
        by_source.setdefault("low" if row[0][0] < 25 else "high", []).append(row)
    return {f"{prefix}/{name}": loss_one_by_one(tiny(), each).item() for name, each in by_source.items()}


def logged_by_source(kind, **settings):
    keywords = {"eval_plan": "plan", "loss_by_source": True}
    settings |= {"learning_rate": 0, "logging_steps": 2, "save_strategy": "no"}
    if kind == "sft":
        trainer = sft(keywords=keywords, **settings)
    else:
        trainer = PlanTrainer(tiny(), arguments(**settings), plan="plan", **keywords)
    trainer.train()
    trainer.evaluate()
    lines = [
        {key: value for key, value in line.items() if "loss/" in key} for line in trainer.state.log_history
    ]
    return list(filter(None, lines))


def expected_by_source():
    steps = steps_of()
    logged = [losses_by_source(steps[end - 2] + steps[end - 1], "loss") for end in (2, 4)]
    assert len(logged[0]) == 2
    return [*logged, losses_by_source(rows_in(steps), "eval_loss")]


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_the_log_has_each_sources_loss_since_the_last_line(kind):
    plan_two_sources()
    assert_alike(logged_by_source(kind), expected_by_source())


def test_a_sources_loss_is_right_after_more_targets_than_float32_can_count():
    losses = SourceLosses(["web"], torch.device("cpu"), shifts_labels=False)
    model, labels = torch.nn.Identity(), torch.zeros(1, 2**18, dtype=torch.int64)
    for loss in [3.0] * 64 + [1.0] * 64:
        with losses.watching(model, labels, labels.numpy()):
            model({"log_probs": torch.full(labels.shape, -loss)})
    one_rank = SimpleNamespace(reduce=lambda sums, _: sums)
    assert losses.take_means(one_rank, "loss") == {"loss/web": 2}


def pairs(count, seed):
    draw = random.Random(seed)

    def words(first, last):
        return draw.choices(range(first, last), k=draw.randint(1, 4))

    return [(words(0, 16), words(16, 32), words(32, 48), draw.randint(0, 4) / 4) for _ in range(count)]


# Each plan's last step has so few pairs that one of two ranks has none, and some batches have none at all.
TRAINED_PAIRS, HELD_OUT_PAIRS = pairs(19, 0), pairs(11, 1)


def plan_pairs(**config):
    for name, listed in {"pairs": TRAINED_PAIRS, "val-pairs": HELD_OUT_PAIRS}.items():
        lines = []
        for *parts, margin in listed:
            texts = ("".join(f" <{token}>" for token in part) for part in parts)
            lines.append(dict(zip(["prompt", "chosen", "rejected"], texts, strict=True), margin=margin))
        shape = {"seq_len": 32, "global_batch_size": PAIRS_A_STEP, "shuffle": False, "drop_last": False}
        shape |= {"layout": "preference", "packing": "none", "batch_columns": ["margin"]}
        plan(name, sources={"a": write_jsonl(f"{name}.jsonl", lines)}, tokenizer="model", **shape | config)


def reward_model():
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=1)


def reward(model, prompt, answer):
    hidden = model.model(torch.tensor([[*prompt, *answer, EOS]])).last_hidden_state
    return model.score(hidden[0, -1])[0]


def reward_loss(model, _, prompt, chosen, rejected, margin):
    better, worse = reward(model, prompt, chosen), reward(model, prompt, rejected)
    return -F.logsigmoid(better - worse - margin) + 0.1 * (better + worse) ** 2


def dpo_loss(model, reference, prompt, chosen, rejected, _):
    def score(scorer, answer):
        tokens = torch.tensor([*prompt, *answer, EOS])
        logits = scorer(tokens[None]).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")

    better, worse = (score(model, each) - score(reference, each).detach() for each in (chosen, rejected))
    return -F.logsigmoid(0.1 * (better - worse))


def pairs_one_by_one(kind):
    """As `trained_one_by_one`, from the pairs as they were written."""
    model, pair_loss = (tiny(), dpo_loss) if kind == "dpo" else (reward_model(), reward_loss)
    reference = copy.deepcopy(model)

    def mean_loss(listed):
        return torch.stack([pair_loss(model, reference, *pair) for pair in listed]).mean()

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for first in range(0, len(TRAINED_PAIRS), PAIRS_A_STEP):
        losses.append(mean_loss(TRAINED_PAIRS[first : first + PAIRS_A_STEP]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return joined(losses), joined(model.parameters()), mean_loss(HELD_OUT_PAIRS).item()


def pair_trainer(kind, keywords=None, **settings):
    keywords = {"plan": "pairs", "eval_plan": "val-pairs"} | (keywords or {})
    settings |= {"per_device_eval_batch_size": 2}
    if kind == "dpo":
        return with_plan(trl.DPOTrainer)("model", args=arguments(trl.DPOConfig, **settings), **keywords)
    args = arguments(trl.RewardConfig, center_rewards_coefficient=0.1, **settings)
    return with_plan(trl.RewardTrainer)(reward_model(), args, **keywords)


@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_a_trainer_of_pairs_follows_the_oracle_and_resumes(kind):
    plan_pairs()
    assert_follows_and_resumes(lambda **settings: pair_trainer(kind, **settings), pairs_one_by_one(kind))


def test_empty_rows_do_not_count_in_a_reward_models_accuracy():
    plan_pairs()
    model = reward_model()
    is_right = [
        float(reward(model, prompt, chosen) > reward(model, prompt, rejected))
        for prompt, chosen, rejected, _ in HELD_OUT_PAIRS
    ]
    of_batches = [batch.mean() for batch in torch.tensor(is_right).split(2)]  # TRL takes the mean of these.
    assert_alike(pair_trainer("reward").evaluate()["eval_accuracy"], joined(of_batches).mean().item())


def test_a_batch_without_pairs_spoils_no_weights_under_dpos_other_losses():
    plan_pairs()
    trainer = pair_trainer("dpo", loss_type=["ipo", "sft", "sigmoid_norm"], use_weighting=True)
    losses, weights, evaluated = trained(trainer)
    assert joined([losses, weights, torch.tensor(evaluated)]).isfinite().all()


def test_dpo_with_lora_takes_the_model_without_its_adapter_as_reference():
    plan_pairs()
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    trainer = pair_trainer("dpo", {"peft_config": lora, "loader_options": {"extra_outputs": ["record_ids"]}})
    *_, found = trained(trainer)
    expected = joined([dpo_loss(trainer.model, tiny(), *pair) for pair in HELD_OUT_PAIRS]).mean().item()
    assert_alike(found, expected)
    assert found != pytest.approx(0.6931, abs=1e-3)


def train_on_two_ranks():
    shared = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    found = {"sft": trained(sft(**shared))}
    torch.distributed.barrier()
    found["resumed"] = trained(sft(**shared), "run/checkpoint-2")
    found["by source"] = logged_by_source("sft", **shared)
    return found | {kind: trained(pair_trainer(kind, **shared)) for kind in ("dpo", "reward")}


def test_two_ranks_follow_the_oracle_and_resume():
    plan_two_sources()
    plan_pairs()
    expected = dict.fromkeys(["sft", "resumed"], trained_one_by_one(tiny()))
    expected |= {
        "by source": expected_by_source(),
        **{kind: pairs_one_by_one(kind) for kind in ("dpo", "reward")},
    }
    for found in on_ranks(2, train_on_two_ranks):
        assert_alike(found, expected)


def test_what_would_mistrain_is_refused():
    plan_pairs()
    refused = {
        "would learn the rejected answers too": lambda: sft(keywords={"plan": "pairs"}),
        "would ignore train_dataset": lambda: sft(keywords={"train_dataset": [{"text": "<1>"}]}),
        "Set num_train_epochs=1": lambda: sft(num_train_epochs=3),
        "Plan with `layout: preference`": lambda: pair_trainer("dpo", {"plan": "plan"}),
        "precompute_ref_log_probs": lambda: pair_trainer("dpo", precompute_ref_log_probs=True),
        "loss_by_source needs": lambda: pair_trainer("reward", {"loss_by_source": True}),
        "compute_metrics needs": lambda: pair_trainer("reward", {"compute_metrics": vars}).evaluate(),
        "TRL's KTOTrainer takes batches": lambda: with_plan(trl.KTOTrainer),
    }
    for message, attempt in refused.items():
        with pytest.raises(PlanfeedError, match=message):
            attempt()
    plan_pairs(packing="best_fit")
    with pytest.raises(PlanfeedError, match="`packing: none`"):
        pair_trainer("dpo")
