"""The `doorjamb` executable."""

import gc
import signal
import sys


def run_program() -> None:
    """Configure a process that runs a single command, and run it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    gc.set_threshold(50_000)  # importing PyTorch allocates a million objects, none of which is garbage
    try:
        from doorjamb.cli import main
        from doorjamb.utils.memory import tune_allocator

        tune_allocator()
        main()
    except KeyboardInterrupt:
        print("doorjamb: Interrupted. Run the same command again to resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    run_program()
