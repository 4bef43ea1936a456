"""Measure each command at two input sizes: python benchmarks/commands.py GTSRB [NAME_FILTER...]

Each job is a new process. "Process" is its total time, and "Call" is the time of the Python function inside it, from
opening the inputs to writing the report. A filter selects the jobs whose names contain it.
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from sb3_reference import make_sb3_envs
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from doorjamb.datasets.indexing import index_dataset
from doorjamb.utils.image_io import read_image

SB3_SCRIPT = str(Path(__file__).absolute().with_name("sb3_reference.py"))
SHORT_EVALUATION = "--set control=none --set measure.episodes=2 --set measure.cap=200"
SB3_AGENTS = {"car.zip": ("MountainCar-v0", "MlpPolicy"), "freeway.zip": ("FreewayNoFrameskip-v4", "CnnPolicy")}
# Each job is a name, a command template for the size n, and the smaller n. Some jobs read the output of the sweep.
JOBS = [
    ("run, Acrobot, steps", "run cartpole --set task.env=Acrobot-v1 --set learner.steps={n} {short}", 10_000),
    ("run, Assault, steps", "run pong --set task.env=ALE/Assault-v5 --set learner.steps={n} {short}", 2048),
    ("run, signs, images", "run signs --set task.data=signs-{n} --set learner={{net='vgg-small',epochs=1}}", 1000),
    ("evaluate, MountainCar, episodes", "evaluate car.zip --env MountainCar-v0 --set measure.episodes={n}", 20),
    ("evaluate, Freeway, episodes", "evaluate freeway.zip --env FreewayNoFrameskip-v4 --set measure.episodes={n}", 2),
    ("evaluate, signs, images", "evaluate signs --data signs-{n}", 1000),
    ("perturb, signs, images", "perturb signs signs-{n} --target random", 10),
    ("sweep, CartPole, runs", "sweep cartpole --set learner.steps=20000 {short} --over seed={seeds}", 2),
    ("report, runs", "report sweep-{n}", 2),
    ("audit, CartPole, episodes", "audit sweep-2/{first_run} --set audit.episodes={n}", 12),
    ("audit, Pong, episodes", "audit pong --env ALE/Pong-v5 --set audit.episodes={n}", 4),
    ("audit, signs, images", "audit signs --data signs-{n}", 1000),
    ("repair, CartPole, steps", "repair sweep-2/{first_run} --set repair.options.steps={n}", 20_000),
    ("repair, Pong, steps", "repair pong --env ALE/Pong-v5 --set repair.options.steps={n} {short}", 3000),
    ("repair, signs, steps", "repair signs --data signs-1000 --set repair.options.steps={n}", 1000),
]
TABLE_HEADER = "| Job | Size | Process, s | Call, s | Peak, MB | Report, MB | Reference: process, call |"


def measure_process(*python_arguments):
    """Run Python, and return its seconds, its peak memory in MiB including child processes, and its output."""
    with tempfile.TemporaryFile("w+") as output_file:
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *python_arguments], stdout=output_file, stderr=output_file)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in [process, *process.children()]))
            time.sleep(0.05)
        elapsed_seconds = time.perf_counter() - start_time
        output_file.seek(0)
        output = output_file.read()
    assert process.returncode in (0, 3, 4), output
    return elapsed_seconds, peak_bytes / 2**20, output


def write_inputs(gtsrb):
    """Write datasets of several sizes, and untrained agents whose episodes have a fixed length."""
    records = index_dataset(gtsrb).test
    for output_index, record_index in enumerate(np.random.default_rng(1).permutation(len(records))[:10_000]):
        record = records[record_index]
        image = read_image(record.path).crop(record.box).resize((32, 32))
        for dataset_size in (size for size in (10, 100, 1000, 10_000) if output_index < size):
            (class_directory := Path(f"signs-{dataset_size}", str(record.label))).mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"{output_index}.png", compress_level=1)
    for file_name, (env_id, policy_name) in SB3_AGENTS.items():
        PPO(policy_name, make_sb3_envs(env_id, 1, DummyVecEnv), seed=0).save(file_name)


def measure_command(template, size):
    """Return the table cells for doorjamb."""
    first_run = next((path.name for path in Path("sweep-2").glob("seed-0-*")), "")
    seeds = ",".join(map(str, range(size)))
    arguments = template.format(n=size, short=SHORT_EVALUATION, seeds=seeds, first_run=first_run).split()
    output_directory = Path(f"sweep-{size}" if arguments[0] == "sweep" else tempfile.mkdtemp(dir="."))
    process_seconds, peak_memory, _ = measure_process("-m", "doorjamb", *arguments, "--out", output_directory)
    call_seconds = json.loads((output_directory / "result.json").read_bytes())["seconds"]
    report_bytes = (output_directory / "report.html").stat().st_size
    return f"{process_seconds:.1f} | {call_seconds:.1f} | {peak_memory:,.0f} | {report_bytes / 1e6:.2f}"


def measure_reference(template, size, is_small):
    """Return the table cell for another way to do the same job, or "" if there is none."""
    command_name, model, *_ = template.split()
    if model in SB3_AGENTS:
        cells = []
        for env_count in (1, size) if is_small else (20,):
            seconds, _, output = measure_process(SB3_SCRIPT, model, SB3_AGENTS[model][0], str(size), str(env_count))
            cells.append(f"`evaluate_policy` on {env_count}: {seconds:.1f}, {float(output.split()[-1]):.1f}")
        return "; ".join(cells)
    if command_name == "sweep" and is_small:
        arguments = f"-m doorjamb run cartpole --set learner.steps=20000 {SHORT_EVALUATION} --seed".split()
        return f"sequential runs: {sum(measure_process(*arguments, str(seed))[0] for seed in range(size)):.1f}"
    return ""


def main(gtsrb, *name_filters):
    gtsrb = gtsrb if gtsrb == "gtsrb" else str(Path(gtsrb).absolute())
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        write_inputs(gtsrb)
        print(TABLE_HEADER, "| --- " * 7 + "|", sep="\n")
        for name, template, small_size in JOBS:
            if name_filters and not any(name_filter in name for name_filter in name_filters):
                continue
            for size in (small_size, 10 * small_size):
                cells = measure_command(template, size), measure_reference(template, size, size == small_size)
                print(f"| {name} | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
