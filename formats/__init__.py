"""Bytes to arrays and back: all that the planner and the executor share. Start with plan/directory.py.

Each package imports only from those listed after it:

    readers/     data files (JSONL, Parquet, token files and others) as records
    plan/        the plan directory, which the planner writes and the executor reads
    shards/      a data file in a form that can be mapped, and the store that holds shards
    storage/     local paths and URLs, and publishing files atomically
    common/      kernels, hashes, threads and checked values

errors.py has the exceptions, topology.py a rank's position in a device mesh, and trace.py the trace format.
"""

from planfeed.formats.errors import CheckFailedError, PlanfeedError
from planfeed.formats.topology import Topology

__all__ = ["CheckFailedError", "PlanfeedError", "Topology"]
