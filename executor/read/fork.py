"""Surviving a fork. `pid` is this process's id, for checks at every batch: `os.getpid` is a system call."""

import os

from numba.core.compiler_lock import global_compiler_lock

pid = os.getpid()


def _renew() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_renew)
# A loop's threads may be loading a kernel. A child forked just then would wait for numba's lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
