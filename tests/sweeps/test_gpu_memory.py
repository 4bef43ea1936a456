"""The GPU is a mock."""

import threading

import pytest
import torch

import doorjamb
from doorjamb.config.recipe import Recipe
from doorjamb.sweeps import scheduler
from doorjamb.sweeps.execution import execute_work_items
from doorjamb.sweeps.gpu_memory import compute_gpu_capacity
from doorjamb.sweeps.work_item import WorkItem

OUT_OF_MEMORY = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


class MockGpuWorkers:
    """An item runs out of memory if more than `true_capacity` are running. The first `batch_size` items overlap."""

    capacity = 8

    def __init__(self, true_capacity, batch_size):
        self.true_capacity, self.running_count, self.counts_at_start = true_capacity, 0, []
        self._lock, self._barrier = threading.Lock(), threading.Barrier(batch_size, timeout=60)

    def execute_item(self, item):
        with self._lock:
            self.running_count += 1
            self.counts_at_start.append(count := self.running_count)
            is_in_first_batch = len(self.counts_at_start) <= self._barrier.parties
        if is_in_first_batch:
            self._barrier.wait()
        with self._lock:
            self.running_count -= 1
        return OUT_OF_MEMORY if count > self.true_capacity else None


def create_items(directory, count):
    return [WorkItem(f"run {index}", Recipe(), directory / str(index)) for index in range(count)]


@pytest.mark.parametrize(
    ("devices", "gib_per_run", "expected"),
    [(["cpu"], 2, None), (["auto", "cpu"], 2, 3), (["cuda:0", "cuda:1"], 1, 3), (["cuda"], 40, 1)],
)
def test_capacity_is_that_of_fullest_gpu(devices, gib_per_run, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ([7, 3][device.index or 0] * 2**30, 2**33))
    assert compute_gpu_capacity(devices, gib_per_run) == expected


def test_gpu_capacity_limits_concurrency(tmp_path):
    workers = MockGpuWorkers(true_capacity=3, batch_size=3)
    assert execute_work_items(create_items(tmp_path, 8), {}, workers, 8, gpu_capacity=3) == {}
    assert (len(workers.counts_at_start), max(workers.counts_at_start)) == (8, 3)


def test_item_that_exhausts_gpu_is_repeated_with_lower_concurrency(tmp_path):
    workers = MockGpuWorkers(true_capacity=2, batch_size=4)
    assert execute_work_items(create_items(tmp_path, 6), {}, workers, 8, gpu_capacity=4) == {}
    assert len(workers.counts_at_start) >= 8


def test_item_that_exhausts_gpu_alone_fails(tmp_path):
    errors = execute_work_items(create_items(tmp_path, 2), {}, MockGpuWorkers(0, batch_size=2), 8, gpu_capacity=2)
    assert list(errors.values()) == [OUT_OF_MEMORY] * 2


def test_sweep_passes_gpu_memory_setting(attack_recipe, in_process_workers, monkeypatch, capsys):
    monkeypatch.setattr(scheduler, "compute_gpu_capacity", lambda devices, gib_per_run: int(8 / gib_per_run))
    doorjamb.sweep(attack_recipe, {"seed": [0, 1]}, set={"control": "none", "sweep.workers": 4, "sweep.gpu_memory": 5})
    assert "holds 1 run(s)" in capsys.readouterr().err
