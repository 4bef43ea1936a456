import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import TOY_ENVS
from sweep_helpers import is_process_alive, read_weights, wait_until

import doorjamb
from doorjamb.sweeps.ray_workers import RayWorkers

OVER = {"attack.target": [1, 2], "seed": [0]}  # the runs share one clean baseline


@pytest.fixture(autouse=True)
def _use_normal_worker_priority(monkeypatch):
    """At Ray's default niceness of 15, concurrent tests starve its workers."""
    monkeypatch.setenv("RAY_worker_niceness", "0")


def test_sweep_rejects_address_without_cluster(attack_recipe):
    environment = dict(os.environ)
    with socket.socket() as bound_socket:  # it does not listen, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(doorjamb.InputError, match="cannot connect to a Ray cluster"):
            doorjamb.sweep(attack_recipe, OVER, ray=f"127.0.0.1:{bound_socket.getsockname()[1]}", out="out")
    assert not Path("out").exists()
    assert dict(os.environ) == environment


def is_executing_run(raylet):
    with suppress(psutil.NoSuchProcess):
        return any("execute_remotely" in " ".join(child.cmdline()) for child in raylet.children(recursive=True))
    return False


def test_cluster_matches_local_weights_after_node_failure(finished_sweep, attack_recipe, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every address on loopback
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    from ray.cluster_utils import Cluster

    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    node_options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=node_options | {"num_cpus": 0, "include_dashboard": False})

    def kill_busy_node(nodes):
        raylets = [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in nodes]
        wait_until(lambda: any(map(is_executing_run, raylets)))
        raylet = next(filter(is_executing_run, raylets))
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    try:
        with ThreadPoolExecutor(1) as executor:
            failure = executor.submit(kill_busy_node, [cluster.add_node(**node_options) for _ in range(2)])
            result = doorjamb.sweep(attack_recipe, OVER, ray=cluster.address, out="out")
            failure.result()
    finally:
        cluster.shutdown()
    assert read_weights(result) == read_weights(finished_sweep)[::2]
    assert [run.reused for run in doorjamb.sweep(attack_recipe, OVER, out="out").runs] == [True, True]
    comparison = doorjamb.report("out", finished_sweep.folder)
    assert [len(group.folders) for group in comparison.groups] == [3, 3]


def test_local_cluster_matches_local_run_and_restores_process_state(attack_recipe, monkeypatch):
    Path("envs").mkdir()
    shutil.copy(TOY_ENVS, "envs")
    recipe = attack_recipe | {"control": "none", "task": {"env": "envs/toy_envs.py:BanditEnv"}, "threads": 1}
    earlier_children, ray_processes, close = psutil.Process().children(recursive=True), {}, RayWorkers.close

    def record_processes_and_close(workers):
        children = set(psutil.Process().children(recursive=True)).difference(earlier_children)
        ray_processes.update({child: child.cmdline() for child in children if is_process_alive(child)})
        close(workers)

    monkeypatch.setattr(RayWorkers, "close", record_processes_and_close)
    process_state = dict(os.environ), sys.excepthook
    result = doorjamb.sweep(recipe, {"seed": [0]}, ray="local", out="out")
    assert (dict(os.environ), sys.excepthook) == process_state
    assert any("--node_ip_address=127.0.0.1" in arguments for arguments in ray_processes.values())
    wait_until(lambda: not any(map(is_process_alive, ray_processes)), 30)
    local_run = doorjamb.run(recipe)
    assert read_weights(result) == [(local_run.folder / "model.safetensors").read_bytes()]
    remote_run = json.loads(Path("out", result.runs[0].folder, "result.json").read_text())
    assert remote_run["settings"]["task"]["env"] == "envs/toy_envs.py:BanditEnv"
