"""Allocator tuning, and memory limits for untrusted files."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from doorjamb.exceptions import InputError
from doorjamb.utils.threads import find_c_function, get_thread_count

MARGIN_BYTES, THREAD_BYTES = 2**30, 2**25
_limit_lock = threading.RLock()  # so that a thread never restores another thread's temporary limit


def tune_allocator() -> None:
    """Make malloc retain freed batches, which avoids a page fault for every 4 KiB of the next batch.

    The change is irreversible, so only the command line and sweep workers call this.
    """
    if mallopt := find_c_function("mallopt"):
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD


@contextmanager
def limit_memory(max_bytes: int, subject: str) -> Iterator[None]:
    """On Linux, make allocations fail once the process has grown by `max_bytes` plus a margin."""
    if sys.platform != "linux":
        yield
        return
    process, max_bytes = psutil.Process(), max_bytes + MARGIN_BYTES + THREAD_BYTES * get_thread_count()
    with _limit_lock:
        soft, hard = process.rlimit(psutil.RLIMIT_DATA)
        limit = process.memory_info().data + max_bytes
        process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
        try:
            yield
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            raise InputError(f"{subject} needs more memory than its limit, {max_bytes / 2**30:.1f} GiB.") from error
        finally:
            process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def _is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch has no exception class for a failed CPU allocation."""
    return error is not None and (
        isinstance(error, MemoryError) or "can't allocate memory" in str(error) or _is_out_of_memory(error.__cause__)
    )
