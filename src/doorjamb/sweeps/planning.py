"""The work items of a sweep. A training that several runs depend on is a separate item, which is executed once."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from doorjamb.commands.run_stages import PRETRAIN_CHECKPOINT, RunStages
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.run import RunResult
from doorjamb.core.results.sweep import SweepResult
from doorjamb.exceptions import InputError
from doorjamb.storage.output_directory import (
    REFUSAL_ADVICE,
    SAMPLES_FILE,
    OutputDirectory,
    read_result,
    sanitize_file_name,
)
from doorjamb.sweeps.grid import Grid, GridPoint
from doorjamb.sweeps.work_item import TRAINED_MARKER_FILE, WorkItem
from doorjamb.tasks.base import Task

SHARED_DIRECTORY = "shared"


@dataclass
class PlannedRun:
    point: GridPoint
    output: OutputDirectory[RunResult]  # `assign_run_directories` sets its path
    stages: dict[str, tuple[str, Recipe]]  # by checkpoint name, the digest and recipe of the training


def validate_grid(grid: Grid, is_remote: bool) -> list[PlannedRun]:
    """Load and validate the inputs of every point, so that an invalid value is reported before any run starts."""
    task_cache: dict[str, Task] = {}
    runs, validated_recipes = [], set()
    for point in grid.points:
        recipe = point.recipe.model_copy(update={"device": "cpu"} if is_remote else {})  # only workers need the GPU
        with point.annotate_errors(), RunStages(recipe, tasks=task_cache) as run_stages:
            if (seedless_recipe := recipe.model_dump_json(exclude={"seed"})) not in validated_recipes:
                validated_recipes.add(seedless_recipe)
                run_stages.validate_training()
            stages = {
                checkpoint: (
                    run_stages.compute_stage_digest(stage),
                    stage.model_copy(update={"device": point.recipe.device}),
                )
                for checkpoint, stage in run_stages.stage_recipes.items()
            }
            runs.append(PlannedRun(point, run_stages.get_output_directory("", None), stages))
    return runs


def assign_run_directories(runs: list[PlannedRun], sweep_output: OutputDirectory[SweepResult]) -> None:
    """Name each run's directory after its point and digest. Points with the same digest share a directory.

    The grid may have grown since an earlier call, whose runs keep their names, but may not drop a finished run.
    """
    digests = {run.output.digest for run in runs}
    for earlier_run in read_result(sweep_output.path, SweepResult).runs if sweep_output.is_finished() else ():
        if earlier_run.status == "done" and earlier_run.folder.rpartition("-")[2] not in digests:
            raise InputError(
                f"{sweep_output.path} contains a sweep whose run {earlier_run.folder} is not in this grid. "
                f"{REFUSAL_ADVICE}"
            )
    names = {path.name.rpartition("-")[2]: path.name for path in sweep_output.path.glob("*-*")}
    for run in runs:
        name = names.setdefault(run.output.digest, f"{sanitize_file_name(str(run.point))}-{run.output.digest}")
        run.output.path = sweep_output.path.resolve() / name


def plan_work_items(runs: list[PlannedRun], sweep_directory: Path) -> list[WorkItem]:
    """Return the unfinished shared trainings that `runs` depend on, followed by an item for each distinct run."""
    run_items: dict[Path, WorkItem] = {}
    trainings: dict[Path, WorkItem] = {}
    shared_root = sweep_directory.resolve() / SHARED_DIRECTORY
    for run in runs:
        directories = {checkpoint: shared_root / digest for checkpoint, (digest, _) in run.stages.items()}
        item = WorkItem(str(run.point), run.point.recipe, run.output.path, dependencies=directories)
        run_items.setdefault(item.directory, item)
        for checkpoint, (_, recipe) in run.stages.items():
            if (directory := directories[checkpoint]) not in trainings or recipe.samples:
                pretraining = {PRETRAIN_CHECKPOINT: directories[PRETRAIN_CHECKPOINT]} if recipe.pretrain else {}
                trainings[directory] = WorkItem(
                    f"a training shared with {run.point}", recipe, directory, True, pretraining
                )
    dependencies = [pair for item in run_items.values() for pair in item.dependencies.items()]
    use_counts = Counter(directory for _, directory in dependencies)
    shared_directories = {  # a pretrained model is always shared, for the runs that a later call adds
        directory
        for checkpoint, directory in dependencies
        if use_counts[directory] > 1 or checkpoint == PRETRAIN_CHECKPOINT or directory.exists()
    }
    for item in run_items.values():
        item.dependencies = {name: path for name, path in item.dependencies.items() if path in shared_directories}
    shared_items = [item for directory, item in trainings.items() if directory in shared_directories]
    for item in shared_items:
        if item.recipe.samples and _is_trained(item) and not (item.directory / SAMPLES_FILE).exists():
            shutil.rmtree(item.directory)  # samples can only be recorded during training
    return [item for item in shared_items if not _is_trained(item)] + list(run_items.values())


def _is_trained(item: WorkItem) -> bool:
    return (item.directory / TRAINED_MARKER_FILE).exists()
