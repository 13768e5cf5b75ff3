"""The loader's position in the Trainer's checkpoints."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from planfeed.formats.errors import PlanfeedError


class PlanPosition(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in trainer_state.json, so that a resume on other data is refused.

    Checkpoints hold it under the name of this class, which therefore must not change.
    """

    position: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"position": self.position}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not state.global_step:
            return
        saved = state.stateful_callbacks.get(type(self).__name__)
        if saved is None:
            raise PlanfeedError(
                f"The checkpoint of step {state.global_step:,} is not from a PlanTrainer, so it has no place "
                "in the plan. Load its weights with from_pretrained, and start a new run."
            )
        self.position = saved["attributes"]["position"]
        objects["train_dataloader"].load_state_dict(self.position)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.position = objects["train_dataloader"].state_dict()
