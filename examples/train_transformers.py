"""Train a small Llama with the Hugging Face Trainer. Run it again, and it goes on from its checkpoint.

python examples/make_plans.py
python examples/train_transformers.py
"""

from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from planfeed.executor.transformers import with_plan

set_seed(0)
config = LlamaConfig(
    vocab_size=257, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
args = TrainingArguments(
    output_dir="llama",
    num_train_epochs=1,  # The plan is the whole run.
    per_device_train_batch_size=8,  # With accumulation and ranks, this must make the plan's 8 rows a step.
    learning_rate=3e-3,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=50,
    save_steps=50,
)
# TRL's SFTTrainer, or a subclass of your own, goes where Trainer stands.
trainer = with_plan(Trainer)(
    model=LlamaForCausalLM(config), args=args, plan="plan", eval_plan="plan-val", loss_by_source=True
)
trainer.train(resume_from_checkpoint=any(Path("llama").glob("checkpoint-*")))
