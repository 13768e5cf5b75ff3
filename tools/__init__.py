"""The `planfeed` command, and `open_plan`, which gives the answers of its audits in Python.

cli.py lists the commands, and is the place to start. commands/ has their flags and their printing, and calls
audit/, baking/, gc/, importers/ and preview/, which do the work and print nothing. opened_plan.py is for
Python.

They share named_plan.py, a plan as its user named it; outputs.py and output_kinds.py, which write an output
safely; progress.py, for reports of progress; and text.py, for wording.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planfeed.tools.opened_plan import OpenedPlan, open_plan

__all__ = ["OpenedPlan", "open_plan"]


def __getattr__(name: str) -> Any:
    """Import the audits at first use: they take a second, and every command starts by importing this file."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("planfeed.tools.opened_plan"), name)
