"""The entry point. It exits 1 if a check failed, and 2 for any other failure."""

import signal
import sys
import traceback


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop cleans up as Ctrl-C does.
    try:
        from planfeed.tools.cli import run  # Here, because Ctrl-C may come during a slow import.

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept: run the command again to go on.", file=sys.stderr)
        sys.exit(130)
    except Exception:  # Python would exit 1, and a fault of ours or a lack of memory is no failed check.
        traceback.print_exc()
        sys.exit(2)


if __name__ == "__main__":
    main()
