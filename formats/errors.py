"""The errors that planfeed raises on purpose."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class PlanfeedError(Exception):
    """An expected failure. The message says where it is, which values caused it, and the remedy."""


class CheckFailedError(PlanfeedError):
    """A check that the user asked for ran, and the answer was no."""


class RecordError(Exception):
    """One record cannot be used, and the message says why. Ingest adds the file and the record's number."""


@contextmanager
def explaining(action: str, path: object) -> Iterator[None]:
    """Report a failure of the operating system as "Cannot <action> <path>: <reason>"."""
    try:
        yield
    except PlanfeedError:  # Some errors of object storage are also OSErrors, and are explained already.
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise PlanfeedError(f"Cannot {action} {path}: {reason}.") from error


def choices(wrong: object, valid: Iterable[str], most: int = 40) -> str:
    """Write the remedy for an unknown name: the nearest valid name, and a list of the valid ones.

    >>> choices("txet", ["id", "text"])
    "Did you mean 'text'? The choices are: id, text."
    """
    names = list(valid)
    by_lower = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(wrong).lower(), by_lower, n=1, cutoff=0.5)
    hint = f"Did you mean {by_lower[nearest[0]]!r}? " if nearest else ""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{hint}The choices are: {', '.join(names[:most]) or 'none'}{more}."


def brief(value: object, most: int = 60) -> str:
    """Quote a user's value for a message, in at most `most` characters."""
    try:
        text = "null" if value is None else repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits.
        text = "a value with too many digits"
    return text if len(text) <= most else text[: most - 3] + "..."
