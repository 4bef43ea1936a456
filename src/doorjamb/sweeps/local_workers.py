"""Workers on this machine. Each is a separate process, so that a crash fails only the item that it was executing."""

import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing import resource_tracker
from queue import SimpleQueue

import loky
import psutil
import torch

from doorjamb.sweeps.gpu_memory import is_gpu_memory_error
from doorjamb.sweeps.work_item import WorkItem, execute_work_item
from doorjamb.utils.memory import tune_allocator

MEMORY_PER_RUN_BYTES = 2 * 2**30  # approximately the peak of an Atari run
PARENT_POLL_SECONDS = 0.2


class LocalWorkers:
    def __init__(self, thread_count: int) -> None:
        memory_capacity = psutil.virtual_memory().available // MEMORY_PER_RUN_BYTES
        self.capacity = max(1, min(loky.cpu_count() // thread_count, memory_capacity))
        self._idle_workers: SimpleQueue[loky.ProcessPoolExecutor] = SimpleQueue()
        self._all_workers: list[loky.ProcessPoolExecutor] = []
        thread_variables = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
        self._environment = dict.fromkeys(thread_variables, str(thread_count))
        self._environment["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(MEMORY_PER_RUN_BYTES)  # the default restarts at 300 MB
        self._lock, self._is_closed = threading.Lock(), False

    def execute_item(self, item: WorkItem) -> str | None:
        with self._lock:
            if self._is_closed:
                return "the sweep was stopped"
            future = None
            while not future:
                if self._idle_workers.empty():
                    self._add_worker()
                _block_sigint()
                with suppress(loky.BrokenProcessPool):  # the worker exited while idle
                    future = (worker := self._idle_workers.get()).submit(_execute_and_release_memory, item)
        try:
            error = future.result()
        except loky.BrokenProcessPool:
            return "its process died. It may have crashed, or run out of memory"
        if is_gpu_memory_error(error):
            worker.shutdown(kill_workers=True)  # only its exit frees its CUDA context
        else:
            self._idle_workers.put(worker)
        return error

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._all_workers:
                worker.shutdown(kill_workers=True)

    def _add_worker(self) -> None:
        worker = loky.ProcessPoolExecutor(
            1, initializer=_initialize_worker, initargs=[os.getpid()], env=self._environment
        )
        self._all_workers.append(worker)
        self._idle_workers.put(worker)


def _execute_and_release_memory(item: WorkItem) -> str | None:
    error = execute_work_item(item)
    torch.cuda.empty_cache()  # an idle worker would otherwise keep the peak memory of its run
    return error


def _block_sigint() -> None:
    """A worker inherits this thread's signal mask, so that Ctrl-C during its imports prints no traceback."""
    if os.name == "posix":
        resource_tracker.ensure_running()  # starting it later would clear the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent does."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    tune_allocator()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
