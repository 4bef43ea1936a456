"""Workers on a Ray cluster."""

import dataclasses
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from doorjamb import __version__
from doorjamb.config.loading import find_referenced_paths
from doorjamb.exceptions import InputError, RunError, build_missing_extra_error
from doorjamb.sweeps.remote_execution import execute_remotely, pack_directory, pack_input, receive_outputs
from doorjamb.sweeps.work_item import WorkItem

CONNECT_TIMEOUT_SECONDS, MAX_RETRIES = 20, 3
QUIET_OPTIONS = {"logging_level": "ERROR", "log_to_driver": False}


class RayWorkers:
    """Create it within `open_command`, which restores the environment variables that it and Ray set."""

    capacity = 256  # Ray queues the tasks that do not fit yet, and may grow the cluster for them

    def __init__(self, address: str, thread_count: int, gpu_count: float) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        excepthook = sys.excepthook  # importing Ray replaces it
        try:
            import ray
        except ImportError as error:
            raise build_missing_extra_error("ray", "--ray") from error
        with ExitStack() as cleanup:
            if not ray.is_initialized():  # the caller's own connection is left open
                cleanup.callback(setattr, sys, "excepthook", excepthook)
                if address == "local":
                    _start_local_cluster(ray, cleanup)
                else:
                    _connect_to_cluster(ray, address)
                cleanup.callback(ray.shutdown)
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            if address == "local" and not any(
                node.get("CPU", 0) >= thread_count and node.get("GPU", 0) >= gpu_count for node in nodes
            ):
                raise InputError(
                    f"--ray local: a run needs {thread_count} CPU(s) and {gpu_count:g} GPU(s); too few exist here."
                )
            self._cleanup = cleanup.pop_all()
        self._ray = ray
        self._task = ray.remote(num_cpus=thread_count, num_gpus=gpu_count, max_retries=MAX_RETRIES)(execute_remotely)
        self._device = "cuda" if gpu_count else "cpu"  # a task sees only the GPUs that it requested
        self._input_references: dict[tuple[str, Path], Any] = {}
        self._lock = threading.Lock()

    def execute_item(self, item: WorkItem) -> str | None:
        inputs = [self._upload_input(*pair) for pair in find_referenced_paths(item.recipe.model_dump()).items()]
        device = "cpu" if item.recipe.device == "cpu" else self._device
        item = dataclasses.replace(item, recipe=item.recipe.model_copy(update={"device": device}))
        try:
            reference = self._task.remote(__version__, Path.cwd(), item, pack_directory(item.directory), *inputs)
            error, output_archive = self._ray.get(reference)
        except self._ray.exceptions.RayError as ray_error:
            return f"Ray could not finish it: {str(ray_error).strip().splitlines()[-1]}"
        receive_outputs(output_archive, item.directory)
        return error

    def close(self) -> None:
        self._cleanup.close()

    def _upload_input(self, key: str, path: Path) -> Any:
        """Put each input in Ray's object store once."""
        with self._lock:
            if (key, path) not in self._input_references:
                self._input_references[key, path] = self._ray.put(pack_input(key, path))
            return self._input_references[key, path]


def _start_local_cluster(ray: Any, cleanup: ExitStack) -> None:
    """Bind to the loopback interface only, because any client of a Ray cluster can execute code on it."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # for Ray's child processes
    constants = ray._private.ray_constants  # this process read the variable when it imported Ray
    cleanup.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
    constants.ENABLE_RAY_CLUSTER = False
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **QUIET_OPTIONS)
    except Exception as error:  # Ray raises the base class on a timeout
        raise RunError(f"--ray local: Ray did not start ({error!s:.300}).") from error
    if signal.getsignal(signal.SIGTERM) != sigterm_handler:
        signal.signal(signal.SIGTERM, sigterm_handler)


def _connect_to_cluster(ray: Any, address: str) -> None:
    errors: list[Exception] = []

    def attempt_connection() -> None:
        try:
            if address != "auto":
                url = urlsplit(address if "://" in address else f"//{address}")
                if not url.hostname or not url.port:
                    raise ValueError("expected HOST:PORT, ray://HOST:PORT, auto or local")
                socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address, **QUIET_OPTIONS)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=attempt_connection, daemon=True)  # `ray.init` retries for many minutes
    thread.start()
    thread.join(CONNECT_TIMEOUT_SECONDS)
    if errors or thread.is_alive():
        cause = f"{errors[0]!s:.300}" if errors else f"no response in {CONNECT_TIMEOUT_SECONDS} s"
        raise InputError(f"--ray {address}: cannot connect to a Ray cluster ({cause}).")
