"""Reading loaders that the first release pickled.

That release pickled a loader's private objects, under names that have since gone. Stand-ins take those
names and only collect the pickled values, from which `convert` recovers the loader's arguments.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_OLD_NAMES = {
    "planfeed.executor.batch": ["Style"],
    "planfeed.executor.cached.reader": ["CacheSettings"],
    "planfeed.executor.context": ["ContextSplit"],
    "planfeed.executor.field_form": ["FieldForm"],
    "planfeed.executor.pair_form": ["PairForm"],
    "planfeed.executor.schedule": ["Deal"],
    "planfeed.executor.token_form": ["TokenForm"],
    "planfeed.executor.torch_device": ["Mover"],
    "planfeed.executor.trainers": ["_Convention", "_for_megatron", "_for_torchtitan", "_for_transformers"],
    "planfeed.formats.manifest": ["FieldShape", "Layout", "Span", "StageSummary"],
    "planfeed.formats.plan": ["_reopen"],
}

# An output that each `trainer=` asks for, and that none of those after it does.
_TRAINER_OF_OUTPUT = {
    "seq_idx": "transformers",
    "loss_mask": "megatron",
    "shift_labels": "torchtitan",
    "sequence_id": "llm_foundry",
}


class _StandIn:
    """Takes the place of an old class or function, and keeps what the pickle passes to it."""

    def __init__(self, *arguments: Any, **fields: Any) -> None:
        vars(self).update(fields, arguments=arguments)


def register_old_names() -> None:
    """Make the old names importable. A pickle names the loader's class first, so this runs in time."""
    for module_name, names in _OLD_NAMES.items():
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            module = sys.modules[module_name] = ModuleType(module_name)
        vars(module).update(dict.fromkeys(names, _StandIn))


def is_released(state: dict[str, Any]) -> bool:
    return isinstance(state.get("_plan"), _StandIn)


def convert(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a released loader's attributes into what `_save` would give, and those of a user's subclass."""
    old = dict(state)
    path, (store, data), storage, files_digest = old.pop("_plan").arguments
    tracer = old.pop("_tracer")
    cache = old.pop("_cache")
    style = old.pop("_style")
    split = style.context_split
    # The argument itself was kept only in a trace's header. One size for all steps means the same.
    sizes = {deal.micro_batch_size for deal in old.pop("_schedule")._deals}
    common_size = sizes.pop() if len(sizes) == 1 else None
    arguments = {
        "plan": str(path),
        "micro_batch_size": tracer._attempt.micro_batch_size if tracer else common_size,
        "uneven": "pad",  # This changes nothing for a loader that was accepted without it.
        "outputs": old.pop("_form").names,
        **vars(style),
        "context_split": split and split.kind,
        "context_rank": split and split.rank,
        "context_size": split and split.size,
        "prefetch": old.pop("_prefetch"),
        "io": "mmap" if old.pop("_mapped") else "read",
        "max_open_shards": old.pop("_cap"),
        "trace": tracer and tracer._folder,
        "store": store and str(store),
        "data": data and str(data),
        "cache": cache and cache.folder,
        "cache_bytes": cache and cache.capacity,
    }
    saved = {
        "arguments": arguments,
        "storage": vars(storage),
        "topology": vars(old.pop("topology")),
        "is_taken_as_alone": old.pop("_is_taken_as_alone"),
        "files_digest": files_digest,
        "start": old.pop("_start"),
        "position": old.pop("_position"),
    }
    del old["context_size"], old["_readers"], old["_seeks"]
    if isinstance(old.get("_mover"), _StandIn):
        saved |= _take_torch_values(old)
    return saved, old


def _take_torch_values(old: dict[str, Any]) -> dict[str, Any]:
    """Remove a `TorchLoader`'s attributes from `old`, and return them as its `_save` would."""
    outputs = old.pop("_convention").options.get("outputs", ())
    mover = old.pop("_mover")
    return {
        "origin": old.pop("_origin"),
        "parent_start": old.pop("_sought"),
        "has_looped": old.pop("_has_looped"),
        "shared": old.pop("_shared"),
        "trainer": next((trainer for name, trainer in _TRAINER_OF_OUTPUT.items() if name in outputs), None),
        "device": mover.device,
        "pin_memory": mover._pins,
        "broadcast": old.pop("_broadcast"),
        "needs_main_process": old.pop("_needs_main_process"),
    }
