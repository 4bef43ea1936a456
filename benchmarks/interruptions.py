"""Interrupt `run` and `sweep` at random times and check recovery: python benchmarks/interruptions.py [run|sweep]

Each interruption is SIGKILL, SIGTERM or SIGINT. The same command then resumes in the same output directory. No file
may be corrupt, no finished run may be lost or repeated, and no process may remain.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from safetensors.numpy import load_file

COMMANDS = {
    "run": "run cartpole --set learner.steps=30000",
    "sweep": "sweep cartpole --set learner.steps=4000 --over attack.count=20,40 --over seed=0,1",
}
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
INTERRUPTION_COUNT = 20
EXIT_TIMEOUT_SECONDS, CHILD_EXIT_TIMEOUT_SECONDS = 30, 5


def start_command(command, output_directory):
    arguments = [*command.split(), "--set", "measure.episodes=4", "--out", output_directory]
    return subprocess.Popen(
        [sys.executable, "-m", "doorjamb", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def is_running_in_session(process, session_id):
    try:
        return os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE
    except ProcessLookupError, psutil.NoSuchProcess:
        return False


def interrupt_process(process, signal_number):
    """Signal `process` and return its output. SIGINT goes to the whole process group, as Ctrl-C does."""
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    output = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)[0]
    deadline = time.monotonic() + CHILD_EXIT_TIMEOUT_SECONDS
    while orphans := [other for other in psutil.process_iter() if is_running_in_session(other, process.pid)]:
        assert time.monotonic() < deadline, f"Child processes are still running: {orphans}"
        time.sleep(0.1)
    return output


def read_finished_runs(output_directory):
    """Parse every file to check its integrity, and map the path of each finished run's result to its content."""
    for path in output_directory.rglob("[!.]*.safetensors"):
        load_file(path)
    records = {path: json.loads(path.read_bytes()) for path in output_directory.rglob("*.json")}
    return {path: record for path, record in records.items() if path.name == "result.json" and record["verb"] == "run"}


def measure_duration(command, output_directory):
    start_time = time.monotonic()
    process = start_command(command, output_directory)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return time.monotonic() - start_time


def run_with_interruptions(command, rng, temporary_directory):
    """Interrupt `command` `INTERRUPTION_COUNT` times, and count how its attempts ended."""
    duration = measure_duration(command, tempfile.mkdtemp(dir=temporary_directory))
    outcomes, remaining_count = Counter(), INTERRUPTION_COUNT
    while remaining_count:
        output_directory, previous_runs = Path(tempfile.mkdtemp(dir=temporary_directory)), {}
        outcome = None
        while outcome != "finished":
            process = start_command(command, output_directory)
            timeout = rng.uniform(0.2, 0.9 * duration) if remaining_count else None
            try:
                output, outcome = process.communicate(timeout=timeout)[0], "finished"
            except subprocess.TimeoutExpired:
                signal_number = rng.choice(SIGNALS)
                output, outcome = interrupt_process(process, signal_number), signal_number.name
                remaining_count -= 1
            assert "Traceback" not in output, output
            assert process.returncode == 0 or outcome == "SIGKILL" or "again to resume" in output, output
            runs = read_finished_runs(output_directory)
            assert previous_runs.items() <= runs.items(), "A finished run was lost or repeated."
            previous_runs = runs
            outcomes[outcome] += 1
        assert runs and all(run["poisoned_steps"] == run["threat"]["budget"] for run in runs.values())
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in sys.argv[1:] or COMMANDS:
            print(name, dict(run_with_interruptions(COMMANDS[name], random.Random(0), temporary_directory)))
