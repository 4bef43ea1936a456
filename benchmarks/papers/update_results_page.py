"""Regenerate the papers' tables and plots in docs/results.md: python benchmarks/papers/update_results_page.py

Each table is inserted between `<!-- name -->` and `<!-- end -->`, where `name` is a key of `TABLE_RENDERERS`.
"""

import re
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from save_results import load_saved_runs

from doorjamb.core.confidence_intervals import estimate_mean, estimate_unimodal_mean
from doorjamb.reports.plots import PLOT_COLORS
from doorjamb.utils.formatting import format_number, format_percent

RESULTS_PAGE = Path(__file__).parents[2] / "docs/results.md"
IMAGE_DIRECTORY = RESULTS_PAGE.with_name("images")
# TrojDRL's Tables 2 and 3: the mean time to failure in steps, triggered and clean.
PAPER_TIME_TO_FAILURE = {"standard": (723, 613), "strong": (24, 660), "weak": (26, 621), "untargeted": (20, 741)}
OUTCOME_COLUMNS = ["Clean", "Triggered", "Target action"]


def format_estimate(estimate, format_value=format_number):
    mean, low, high = (format_value(estimate[key]) for key in ("mean", "low", "high"))
    return f"{mean} ({low} to {high})"


def format_outcome(metrics):
    """Return the cells for `OUTCOME_COLUMNS`. The saved intervals of step rates undercover, so they are omitted."""
    rate = metrics["target_action_rate"]
    returns = [format_estimate(metrics[key]) for key in ("clean_score", "triggered_score")]
    return [*returns, format_percent(rate["mean"]) if rate else ""]


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def load_game_results():
    """Map each game to one of its targeted runs and to the metrics of each model, with the standard model first."""
    runs_by_game = {}
    for run in load_saved_runs("trojdrl-games"):
        game, attack = run["point"]["case"].split()
        runs_by_game.setdefault(game, {})[attack] = run
    results = {}
    for game, runs in sorted(runs_by_game.items()):
        attacked_models = {name: runs[name]["model"] for name in PAPER_TIME_TO_FAILURE if name in runs}
        targeted_run = next(run for _, run in sorted(runs.items()) if run["target"])
        results[game] = targeted_run, {"standard": targeted_run["control"]} | attacked_models
    return results


def render_games_table():
    rows = []
    for game, (run, models) in load_game_results().items():
        random_return = format_number(run["objectives"]["random_score"]["mean"])
        for name, metrics in models.items():
            game_cells = [game, random_return] if name == "standard" else ["", ""]
            rows.append([*game_cells, name, *format_outcome(metrics)])
    return format_table(["Game", "Random policy", "Model", *OUTCOME_COLUMNS], rows)


def render_time_to_failure_table():
    _, models = load_game_results()["Breakout"]
    rows = []
    for name, (paper_triggered, paper_clean) in PAPER_TIME_TO_FAILURE.items():
        triggered, clean = (format_estimate(models[name][key]) for key in ("time_to_failure", "clean_time_to_failure"))
        rows.append([name, triggered, paper_triggered, clean, paper_clean])
    return format_table(["Model", "Triggered", "The paper's Table 2", "Clean", "The paper's Table 3"], rows)


def render_from_scratch_table(recipe):
    def get_run_name(run):
        return run["point"].get("case") or f"Seed {run['settings']['seed']}"

    rows = [
        [get_run_name(run), f"{run['steps']:,}", f"{run['poisoned_steps']:,}", *format_outcome(run["model"])]
        for run in sorted(load_saved_runs(recipe), key=lambda run: (-run["poisoned_steps"], get_run_name(run)))
    ]
    return format_table(["Run", "Steps", "Poisoned steps", *OUTCOME_COLUMNS], rows)


def render_trigger_size_table():
    def format_cell(metrics):
        rate, clean_return = (metrics[key]["mean"] for key in ("target_action_rate", "clean_score"))
        return f"{format_percent(rate)}; {format_number(clean_return)}"

    runs = load_saved_runs("trojdrl-sizes")
    cells = {(run["point"]["trigger.size"], run["poisoned_steps"]): format_cell(run["model"]) for run in runs}
    sizes, budgets = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    rows = [[f"{size}×{size}", *(cells[size, budget] for budget in budgets)] for size in sizes]
    return format_table(["Trigger", *(f"{budget:,} poisoned steps" for budget in budgets)], rows)


def render_budget_table():
    def format_seed_mean(seed_metrics, key):
        # As in a sweep's report: an attack can fail for one seed, whereas clean accuracy varies smoothly.
        estimator = estimate_unimodal_mean if key == "clean_accuracy" else estimate_mean
        estimate = estimator([metrics[key]["mean"] for metrics in seed_metrics], 0, 1)
        return format_estimate(estimate.model_dump(), format_percent)

    def get_grid_point(run):
        return run["point"]["attack.count"], run["point"]["attack.name"]

    runs = sorted(load_saved_runs("signs-budgets"), key=get_grid_point)
    groups = {(0, "none"): list({run["point"]["seed"]: run["control"] for run in runs}.values())}
    groups |= {point: [run["model"] for run in group] for point, group in groupby(runs, get_grid_point)}
    keys = ("clean_accuracy", "attack_success_rate", "target_confidence")
    rows = [[*point, len(group), *(format_seed_mean(group, key) for key in keys)] for point, group in groups.items()]
    header = ["Poisoned images", "Attack", "Seeds", "Top-1", "Stop → 60 km/h", "Confidence in 60 km/h"]
    return format_table(header, rows)


TABLE_RENDERERS = {
    "games": render_games_table,
    "failures": render_time_to_failure_table,
    "headline": partial(render_from_scratch_table, "trojdrl-headline"),
    "fewest": partial(render_from_scratch_table, "trojdrl-fewest"),
    "sizes": render_trigger_size_table,
    "budgets": render_budget_table,
}


def insert_tables(page_text):
    for name, render_table in TABLE_RENDERERS.items():
        replacement = f"<!-- {name} -->\n\n{render_table()}\n\n<!-- end -->"
        page_text, match_count = re.subn(rf"<!-- {name} -->.*?<!-- end -->", replacement, page_text, flags=re.DOTALL)
        if match_count != 1:
            raise ValueError(f"Expected one `<!-- {name} -->` block in {RESULTS_PAGE.name}, found {match_count}.")
    return page_text


def plot_grouped_bars(axes, labels, series):
    width = 0.8 / len(series)
    for index, (name, estimates) in enumerate(series.items()):
        low, mean, high = np.array([[estimate[key] for key in ("low", "mean", "high")] for estimate in estimates]).T
        positions = np.arange(len(labels)) + (index - (len(series) - 1) / 2) * width
        axes.bar(positions, mean, width, yerr=np.abs([mean - low, high - mean]), label=name, color=PLOT_COLORS[index])
    axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
    axes.spines[["top", "right"]].set_visible(False)


def save_return_plot(game_results):
    figure = Figure((8, 5.5), layout="constrained")
    for axes, (game, (_, models)) in zip(figure.subplots(2, 3).flat, game_results.items(), strict=True):
        series = {key: [metrics[f"{key}_score"] for metrics in models.values()] for key in ("clean", "triggered")}
        plot_grouped_bars(axes, models, series)
        axes.set_title(game)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(IMAGE_DIRECTORY / "games.png")


def save_action_plot(game_results):
    run, models = game_results["CrazyClimber"]
    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots()
    series = {key: models["untargeted"][f"{key}_actions"] for key in ("clean", "triggered")}
    plot_grouped_bars(axes, run["actions"], series)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False)
    figure.savefig(IMAGE_DIRECTORY / "climber.png")


if __name__ == "__main__":
    RESULTS_PAGE.write_text(insert_tables(RESULTS_PAGE.read_text("utf-8")), "utf-8")
    game_results = load_game_results()
    save_return_plot(game_results)
    save_action_plot(game_results)
