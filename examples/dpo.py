"""DPO on packed preference pairs: python examples/dpo.py pairs.jsonl"""

import argparse
import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from planfeed.executor.torch import TorchLoader
from planfeed.planner import build_plan


def chosen_minus_rejected(model, batch):
    """For each pair, the log-probability of its chosen answer less that of its rejected one."""
    logits = model(**batch).logits[0].float()
    log_probs = -F.cross_entropy(logits, batch["shift_labels"][0], reduction="none")  # 0 outside the answers
    # Slice 2p is pair p's chosen sequence, and 2p + 1 its rejected one. Padding is -1, and lands in sums[0].
    bins = batch["slice_id"][0] + 1
    sums = log_probs.new_zeros(int(bins.max()) + 1).index_add(0, bins, log_probs)
    return sums[1::2] - sums[2::2]


def dpo_loss(model, reference, batch, beta):
    """The batch's part of the mean loss over the step's pairs, however many of them it holds."""
    with torch.no_grad():
        reference_margins = chosen_minus_rejected(reference, batch)
    margins = chosen_minus_rejected(model, batch) - reference_margins
    return -F.logsigmoid(beta * margins).sum() * batch.loss_scale


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="records with `chosen` and `rejected`, and perhaps `prompt`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=2048, help="a pair's two sequences must fit together")
    parser.add_argument("--batch-size", type=int, default=8, help="rows a step")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--output", default="aligned")
    arguments = parser.parse_args()

    config = {
        "layout": "preference",
        "sources": {"pairs": arguments.file},
        "tokenizer": arguments.model,
        "seq_len": arguments.seq_len,
        "global_batch_size": arguments.batch_size,
        "micro_batch_size": 1,
    }
    build_plan(config, f"{arguments.output}-plan", force=True)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Dropout stays off, or the model would differ from the reference by chance.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device).eval()
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    step_loss = 0.0
    for batch in TorchLoader(f"{arguments.output}-plan", trainer="transformers", device=device):
        loss = dpo_loss(model, reference, batch, arguments.beta)
        loss.backward()
        step_loss += loss.item()
        if batch.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {batch.step}: {batch.loss_tokens} pairs, loss {step_loss:.3f}")
            step_loss = 0.0

    model.save_pretrained(arguments.output)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
