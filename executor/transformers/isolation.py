"""Trying out whether a model keeps the records of a packed row apart."""

import warnings
from typing import Any

import torch
from transformers import TrainerCallback

_RECORDS = 3
_LENGTH = 8  # of each record, in tokens

_REMEDY = (
    "Use a model, an attention implementation or a release of transformers that supports padding-free "
    "batches. Or plan with `packing: none`, and set per_device_train_batch_size and "
    "per_device_eval_batch_size to 1."
)


def keeps_records_apart(model: Any) -> bool:
    """Whether a causal language model's output for a packed record is free of the records before it.

    It runs the model twice without gradients, on a short row in the form of `trainer="transformers"`.
    Where the model is sharded, all ranks must call it together.
    """
    device = next(model.parameters()).device
    tokens = torch.arange(1, _LENGTH + 1, device=device).repeat(_RECORDS, 1)
    changed = tokens.clone()
    changed[1] = tokens[1].flip(0)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        logits, changed_logits = _logits(model, tokens), _logits(model, changed)
    finally:
        for module, mode in modes.items():
            module.training = mode
    # The middle record has changed. No causal model shows that to the first record, so what changes there is
    # rounding, such as a mixture of experts has when its experts get other numbers of tokens.
    rounding, _, leak = (logits - changed_logits).abs().mean(dim=1)
    return bool(leak <= 10 * rounding + 1e-6 * logits.abs().mean())


@torch.no_grad()
def _logits(model: Any, records: torch.Tensor) -> torch.Tensor:
    """Give the model the records as one packed row. Returns a row of logits for each record."""
    places = torch.arange(records.numel(), device=records.device)[None]
    bounds = torch.arange(_RECORDS + 1, dtype=torch.int32, device=records.device) * _LENGTH
    outputs = model(
        input_ids=records.view(1, -1),
        position_ids=places % _LENGTH,
        seq_idx=(places // _LENGTH).int(),
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=_LENGTH,
        max_length_k=_LENGTH,
        use_cache=False,
    )
    logits: torch.Tensor = outputs["logits"][0, -records.numel() :]  # Prompt tuning puts more in front.
    return logits.float().reshape(_RECORDS, -1)


class IsolationCheck(TrainerCallback):  # type: ignore[misc]
    """Warns at the start of training, when the model is on its device, if it lets records see each other."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        model = objects["model"]
        name = type(model).__name__
        try:
            if keeps_records_apart(model):
                return
            problem = (
                f"{name} does not keep packed records apart: each would see those before it in its batch."
            )
        except Exception as error:  # A model of one's own may need other inputs, and still train well.
            problem = f"Whether {name} keeps packed records apart could not be tried: {error!r}."
        if state.is_world_process_zero:
            warnings.warn(f"{problem} {_REMEDY}", stacklevel=1)
