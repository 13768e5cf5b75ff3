"""The entry point. It exits 1 if a check failed, 2 for any other failure, and 130 on Ctrl-C."""

import os
import signal
import sys
import traceback
import warnings
from typing import NoReturn

_CLEANUP_SECONDS = 5  # after Ctrl-C, to remove drafts and stop threads


def main() -> None:
    interrupts = _handle_interrupts()
    warnings.formatwarning = _format_warning
    try:
        from planfeed.tools.cli import run  # Imported late, so that Ctrl-C during it is handled.

        sys.exit(run(sys.argv[1:]))
    except (KeyboardInterrupt, Exception):
        if interrupts:  # A compiler that is interrupted may raise an error of its own instead.
            _exit_interrupted()
        traceback.print_exc()
        sys.exit(2)  # Python would exit 1, which is reserved for a check that failed.


def _format_warning(message: object, *_location: object, **_named: object) -> str:
    """A warning as one line, without the source line that raised it."""
    from planfeed.tools.text import printable

    return f"Warning: {printable(str(message))}\n"


def _handle_interrupts() -> list[int]:
    """Make Ctrl-C and a scheduler's SIGTERM end the process. Returns a list that collects those signals.

    Raising KeyboardInterrupt is not enough: Python drops it inside a callback from C, of which LLVM
    makes many, and a thread that is compiling cannot be stopped. An alarm ends the process regardless.
    """
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> NoReturn:
        if not received:
            signal.signal(signal.SIGALRM, lambda *_: _exit_interrupted())
            signal.alarm(_CLEANUP_SECONDS)
            sys.unraisablehook = lambda _: None
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell's background job ignores it.
        signal.signal(signal.SIGINT, interrupt)
    return received


def _exit_interrupted() -> NoReturn:
    """Exit without waiting for threads. The next run removes any draft that is left."""
    os.write(sys.stderr.fileno(), b"Interrupted. Finished work is kept: run the command again to go on.\n")
    os._exit(130)


if __name__ == "__main__":
    main()
