"""`with_plan` on plans with `batch_columns`."""

import pytest
import transformers
from support import plan, write_jsonl

from planfeed.executor.transformers import with_plan


@with_plan
class ScoreWatcher(transformers.Trainer):
    scores = None

    def compute_loss(self, model, inputs, *arguments, **options):
        self.scores = inputs.get("score")
        return super().compute_loss(model, inputs, *arguments, **options)


@pytest.mark.parametrize("extra", [None, ["score", "slice_id", "step"]])
@pytest.mark.parametrize("layout", ["decoder_only", "encoder_decoder"])
def test_columns_reach_the_loss_on_request_and_never_a_model_that_does_not_name_them(layout, extra):
    records = [{"turns": [{"input_ids": [1, 2], "labels": [3, 4]}], "score": 0.5}] * 2
    source = {"files": write_jsonl("a.jsonl", records), "eos": 9}
    shape = {"seq_len": 8, "global_batch_size": 2, "packing": "none"}
    plan(sources={"a": source}, layout=layout, batch_columns=["score"], **shape)
    if layout == "decoder_only":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes))
    else:
        config = transformers.T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1)
        model = transformers.T5ForConditionalGeneration(config)
    given = set()
    model.register_forward_pre_hook(lambda _, __, keywords: given.update(keywords), with_kwargs=True)
    args = transformers.TrainingArguments(
        "run", num_train_epochs=1, per_device_train_batch_size=2, use_cpu=True, report_to="none"
    )
    trainer = ScoreWatcher(
        model, args, plan="plan", eval_plan="plan", loader_options={"extra_outputs": extra}
    )
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    assert "input_ids" in given
    assert not given & {"score", "slice_id", "step"}
    assert set(trainer.scores.tolist()) == {0.5} if extra else trainer.scores is None
