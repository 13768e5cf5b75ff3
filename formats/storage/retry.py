"""Retrying: requests that failed, after a pause, and reads whose bytes failed a check, at once."""

import random
from collections.abc import Callable
from typing import TypeVar

from planfeed.formats.common.stopping import pause
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.client import TransientError, UnreachableError
from planfeed.formats.storage.settings import Storage

T = TypeVar("T")

_FIRST_PAUSE = 0.1  # seconds
_LONGEST_PAUSE = 20.0
# Not the global generator, which is the trainer's, and has the same seed on every rank.
_JITTER = random.SystemRandom()


class CorruptError(PlanfeedError):
    """Bytes failed their check: on their way here, or where they are kept."""


def back_off(error: TransientError, failures: int, action: str, storage: Storage) -> None:
    """Pause before a retry, twice as long for each failure in a row. Give up after `storage.retries`."""
    if failures > storage.retries:
        reason = storage.without_secrets(str(error)).rstrip(".")
        raise UnreachableError(f"Cannot {action}, after {failures} tries: {reason}. {error.remedy}") from None
    pause(_JITTER.uniform(0.5, 1) * min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(failures - 1, 10)))


def retrying(attempt: Callable[[], T], action: str, storage: Storage) -> T:
    """Call `attempt` until it raises no `TransientError`. `action` describes it for the final error."""
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            failures += 1
            back_off(error, failures, action, storage)


def rereading(read: Callable[[], T], retries: int) -> T:
    """Call `read` again, up to `retries` times, while it raises `CorruptError`.

    Only another read tells a bad transfer from a damaged file. The server did answer, so there is no pause.
    """
    for _ in range(retries):
        try:
            return read()
        except CorruptError:
            continue
    return read()
