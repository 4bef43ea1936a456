"""`sweep`: run a recipe at every point of a grid, and compare the runs."""

import logging
from contextlib import closing
from pathlib import Path

from doorjamb.commands.context import open_command
from doorjamb.commands.report import save_comparison
from doorjamb.config.loading import Overrides, RecipeSource
from doorjamb.config.recipe import Recipe
from doorjamb.config.sweep import SweepSettings
from doorjamb.core.results.run import RunResult
from doorjamb.core.results.sweep import SweepResult, SweepRun
from doorjamb.reports.run_records import RunRecord, build_run_record
from doorjamb.storage.finished_runs import load_finished_run
from doorjamb.storage.output_directory import OutputDirectory, read_result
from doorjamb.sweeps.execution import execute_work_items
from doorjamb.sweeps.gpu_memory import compute_gpu_capacity
from doorjamb.sweeps.grid import Grid, GridAxes, read_grid
from doorjamb.sweeps.local_workers import LocalWorkers
from doorjamb.sweeps.planning import PlannedRun, assign_run_directories, plan_work_items, validate_grid
from doorjamb.sweeps.ray_workers import RayWorkers
from doorjamb.sweeps.work_item import WorkerPool
from doorjamb.utils.redaction import Redactor

logger = logging.getLogger(__name__)


def sweep(
    recipe: RecipeSource,
    over: GridAxes = None,
    *,
    ray: str | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> SweepResult:
    """Run a recipe at every point of a grid. Repeating the call reuses the finished runs and resumes the others.

    Parameters
    ----------
    recipe
        A bundled name, a TOML file, or a mapping of the same tables.
    over
        The values of each dotted key, as a mapping to lists or as `KEY=A,B,C` strings. It extends `sweep.over`.
    ray
        The address of a Ray cluster, `auto`, or `local` to start one. By default the runs use local processes.
    out
        The output directory. By default `runs/sweep-<name>-<digest>`.
    seed
        The seed of every run, unless `over` varies it.
    device
        `auto`, `cpu`, `cuda` or `cuda:N`.
    set
        Overrides of recipe keys, as a mapping or as `KEY=VALUE` strings. The recipe does not vary these keys.
    verbose
        Whether to print status messages and progress bars.

    Returns
    -------
    SweepResult
        The status of each run, and the means and intervals of each group of seeds. A failed run stops no other.
    """
    grid = read_grid(recipe, over, set, {"seed": seed, "device": device})
    with open_command(grid.base_recipe, verbose=verbose) as context:
        context.redactor = Redactor({"points": [point.recipe.model_dump() for point in grid.points]})
        runs = validate_grid(grid, is_remote=bool(ray))
        output = OutputDirectory(SweepResult, "", Recipe(), {}, _get_default_path(grid, runs) if out is None else out)
        assign_run_directories(runs, output)
        reused_paths = {run.output.path for run in runs if load_finished_run(run.output)}
        if reused_paths:
            logger.info("%d run(s) in %s are already finished, so they are reused.", len(reused_paths), output.path)
        unfinished_runs = [run for run in runs if run.output.path not in reused_paths]

        settings = grid.base_recipe.sweep or SweepSettings()
        with closing(_create_workers(grid, settings, ray if unfinished_runs else None)) as workers:
            context.resources.enter_context(output.acquire_directory())
            items = plan_work_items(unfinished_runs, output.path)
            outputs = {run.output.path: run.output for run in unfinished_runs}
            devices = [] if ray else [run.point.recipe.device for run in unfinished_runs]
            gpu_capacity = compute_gpu_capacity(devices, settings.gpu_memory)
            errors = execute_work_items(items, outputs, workers, settings.workers or workers.capacity, gpu_capacity)

        result, records = _collect_results(grid, runs, errors, reused_paths)
        return save_comparison(context, output, result, records)


def _get_default_path(grid: Grid, runs: list[PlannedRun]) -> Path:
    """The grid is part of the default name, but not of `job.json`, so that it can grow."""
    inputs = {"runs": " ".join(run.output.digest for run in runs)}
    return OutputDirectory(SweepResult, f"sweep-{grid.name}", Recipe(), inputs, None).path


def _create_workers(grid: Grid, settings: SweepSettings, ray_address: str | None) -> WorkerPool:
    thread_count = max(point.recipe.threads or 1 for point in grid.points)
    if not ray_address:
        return LocalWorkers(thread_count)
    uses_cuda = any(point.recipe.device.startswith("cuda") for point in grid.points)
    return RayWorkers(ray_address, thread_count, float(uses_cuda) if settings.gpus is None else settings.gpus)


def _collect_results(
    grid: Grid, runs: list[PlannedRun], errors: dict[Path, str], reused_paths: set[Path]
) -> tuple[SweepResult, list[RunRecord]]:
    sweep_runs = []
    records: dict[Path, RunRecord] = {}
    for run in runs:
        path, swept_settings = run.output.path, run.point.swept_settings
        sweep_run = SweepRun(settings=swept_settings, folder=path.name, status="failed", error=errors.get(path))
        if path not in errors:
            run_result = read_result(path, RunResult)
            sweep_run.status, sweep_run.finding, sweep_run.reused = "done", run_result.finding, path in reused_paths
            records.setdefault(path, build_run_record(run_result, path.name, swept_settings))
        sweep_runs.append(sweep_run)
    settings = grid.base_recipe.model_dump(mode="json", exclude_defaults=True)
    return SweepResult(settings=settings, runs=sweep_runs), list(records.values())
