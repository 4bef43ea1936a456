"""Functions that the sweep tests share."""

import time

import psutil


def read_weights(sweep_result, name="model"):
    return [(sweep_result.folder / run.folder / f"{name}.safetensors").read_bytes() for run in sweep_result.runs]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_process_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
