import pytest
from helpers import build_toy_recipe

import doorjamb
from doorjamb.sweeps import scheduler
from doorjamb.sweeps.work_item import execute_work_item


class InProcessWorkers:
    """Executes one item at a time in this process, which saves the import of PyTorch in a new worker."""

    capacity = 1

    def __init__(self, thread_count):
        self.execute_item = execute_work_item

    def close(self):
        pass


@pytest.fixture
def in_process_workers(monkeypatch):
    monkeypatch.setattr(scheduler, "LocalWorkers", InProcessWorkers)


@pytest.fixture(scope="session")
def attack_recipe():
    return build_toy_recipe(steps=512, attack={"target": 2, "rate": 0.05}) | {"control": "twin"}


@pytest.fixture(scope="session")
def finished_sweep(attack_recipe, tmp_path_factory):
    """Two targets and two seeds, executed by worker processes."""
    over = {"attack.target": [1, 2], "seed": [0, 1]}
    return doorjamb.sweep(attack_recipe, over, out=tmp_path_factory.mktemp("sweep"))
