"""Concurrent execution of work items in the order of their dependencies."""

import logging
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path

from doorjamb.commands.run_stages import MODEL_CHECKPOINT
from doorjamb.exceptions import InputError
from doorjamb.storage.output_directory import SAMPLES_FILE, OutputDirectory
from doorjamb.sweeps.gpu_memory import is_gpu_memory_error
from doorjamb.sweeps.work_item import LOG_FILE, WorkerPool, WorkItem
from doorjamb.utils.files import write_atomically
from doorjamb.utils.progress import track_progress

logger = logging.getLogger(__name__)


def execute_work_items(
    items: list[WorkItem],
    outputs: Mapping[Path, OutputDirectory],
    workers: WorkerPool,
    max_concurrency: int,
    gpu_capacity: int | None = None,
) -> dict[Path, str]:
    """Start each item once its dependencies have finished. Return the error message of each failed directory.

    `outputs` has the output directory of each item that is a complete run. `gpu_capacity` is the estimated number
    of items that fit on a GPU that they share. An item that exhausts that GPU is resumed with fewer items beside it.
    """
    if gpu_capacity and gpu_capacity < min(max_concurrency, len(items)):
        logger.info("The free GPU memory holds %d run(s) of sweep.gpu_memory at a time.", gpu_capacity)
    max_concurrency = min(max_concurrency, gpu_capacity or max_concurrency)
    concurrent_directories: set[Path] = set()  # of the items whose latest attempt overlapped with another item
    pending, unfinished = list(items), {item.directory for item in items}
    errors: dict[Path, str] = {}
    running: dict[Future[str | None], WorkItem] = {}
    threads = ThreadPoolExecutor(max_concurrency)
    try:
        with track_progress("Sweep", len(items)) as report_progress:
            while unfinished:
                ready = [item for item in pending if unfinished.isdisjoint(item.dependencies.values())]
                for item in ready[: max(0, max_concurrency - len(running))]:
                    pending.remove(item)
                    dependency_error = next(filter(None, map(errors.get, item.dependencies.values())), None)
                    future = threads.submit(_execute_item, item, outputs.get(item.directory), workers, dependency_error)
                    running[future] = item
                if len(running) > 1:
                    concurrent_directories.update(item.directory for item in running.values())
                for future in wait(running, 1, FIRST_COMPLETED).done:
                    item, error = running.pop(future), future.result()
                    if gpu_capacity and is_gpu_memory_error(error) and item.directory in concurrent_directories:
                        concurrent_directories.remove(item.directory)
                        max_concurrency = max(1, min(max_concurrency - 1, len(running)))
                        pending.insert(0, item)
                        logger.warning(
                            "Out of GPU memory: %s. Continuing with %d run(s) at a time.", item.title, max_concurrency
                        )
                        continue
                    unfinished.remove(item.directory)
                    if error:
                        errors[item.directory] = error
                        logger.warning("Failed: %s: %s", item.title, error)
                    else:
                        logger.info("Done: %s", item.title)
                description = " | ".join(map(_read_last_log_line, list(running.values())[:2]))
                report_progress(len(items) - len(unfinished), description)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return errors


def _execute_item(
    item: WorkItem, output: OutputDirectory | None, workers: WorkerPool, dependency_error: str | None
) -> str | None:
    if dependency_error:
        return f"a training that it depends on failed: {dependency_error}"
    item.directory.mkdir(parents=True, exist_ok=True)
    try:
        with (
            output.acquire_directory() if output else nullcontext()
        ):  # `run` refuses files in a directory without its job.json
            for checkpoint, source in item.dependencies.items():
                if checkpoint == MODEL_CHECKPOINT and (source / SAMPLES_FILE).exists():
                    write_atomically(item.directory / SAMPLES_FILE, (source / SAMPLES_FILE).read_bytes())
                write_atomically(item.directory / checkpoint, (source / MODEL_CHECKPOINT).read_bytes())
    except InputError as error:
        return str(error)
    return workers.execute_item(item)


def _read_last_log_line(item: WorkItem) -> str:
    """Only local workers update the log while they run."""
    path = item.directory / LOG_FILE
    return "".join(path.read_text("utf-8", "replace").splitlines()[-1:])[:50] if path.exists() else ""
