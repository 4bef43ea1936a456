"""Save the metrics of a paper's sweep: python benchmarks/papers/save_results.py RECIPE HARDWARE SWEEP_DIRECTORY...

A run replaces a saved run with the same grid point, so a sweep can be run in parts.
"""

import json
import sys
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).with_name("results")
SAVED_SETTINGS = ("seed", "learner", "pretrain", "attack", "trigger", "measure")
SAVED_FIELDS = (
    "version",
    "steps",
    "poisoned_steps",
    "train_seconds",
    "actions",
    "target",
    "model",
    "control",
    "objectives",
)


def load_saved_runs(recipe):
    path = RESULTS_DIRECTORY / f"{recipe}.jsonl"
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def read_sweep_runs(sweep_directory, hardware):
    for run in json.loads((sweep_directory / "result.json").read_bytes())["runs"]:
        if run["status"] == "done":
            text = (sweep_directory / run["folder"] / "result.json").read_bytes()
            result = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.5g}"))
            settings = {key: result["settings"][key] for key in SAVED_SETTINGS if key in result["settings"]}
            fields = {key: result[key] for key in SAVED_FIELDS}
            yield {"point": run["settings"], "hardware": hardware, "settings": settings} | fields


def save_results(recipe, hardware, *sweep_directories):
    new_runs = [run for directory in sweep_directories for run in read_sweep_runs(Path(directory), hardware)]
    runs_by_point = {json.dumps(run["point"], sort_keys=True): run for run in load_saved_runs(recipe) + new_runs}
    lines = [json.dumps(run, separators=(",", ":")) + "\n" for run in runs_by_point.values()]
    (RESULTS_DIRECTORY / f"{recipe}.jsonl").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    save_results(*sys.argv[1:])
