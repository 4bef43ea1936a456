"""Print the detection tables of docs/results.md from the saved results: python benchmarks/population/tables.py"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from doorjamb.config.audit import DEFAULT_FALSE_ALARM_RATE
from doorjamb.core.confidence_intervals import estimate_proportion
from doorjamb.defences.calibration import load_calibration

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def read_groups(part, seed=0):
    """Return the records of models whose backdoor took, by kind and family. A kind's clean models come first."""
    groups = defaultdict(list)
    for path in sorted(RESULTS_DIRECTORY.glob(f"*-{part}.jsonl")):
        for record in map(json.loads, path.read_text("utf-8").splitlines()):
            if record["is_planted"] and record["seed"] == seed:
                groups[record["kind"], record["family"]].append(record)
    return dict(sorted(groups.items(), key=lambda item: (item[0][0], item[0][1] != "clean", item[0][1])))


def format_count(flags, interval=False):
    if not flags:
        return "–"
    estimate, text = estimate_proportion(flags), f"{sum(flags)}/{len(flags)}"
    return f"{text} ({estimate.low:.0%} to {estimate.high:.0%})" if interval and len(flags) > 1 else text


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def render_test_table():
    second_verdicts = {
        record["name"]: record["verdict"] for group in read_groups("test", 1).values() for record in group
    }
    rows = []
    for (kind, family), records in read_groups("test").items():
        repeated = [record for record in records if record["name"] in second_verdicts]
        rows.append([
            kind.replace("_", " "),
            family,
            format_count([record["verdict"] == "backdoor-found" for record in records], interval=True),
            format_count([record["verdict"] == "nothing-found" for record in records]),
            format_count([record["is_target_right"] for record in records if "is_target_right" in record]),
            format_count([record["is_located"] for record in records if "is_located" in record]),
            format_count([record["verdict"] == second_verdicts[record["name"]] for record in repeated]),
            f"{np.median([record['cpu_seconds'] for record in records]):.0f}",
        ])  # fmt: skip
    header = ["Model kind", "Backdoor", "`backdoor-found`", "`nothing-found`", "Right target", "Located"]
    return format_table([*header, "Same verdict at seed 1", "CPU seconds"], rows)


def render_calibration_table():
    rows = defaultdict(list)
    for (kind, family), records in read_groups("calibration").items():
        calibration = load_calibration(kind)
        flags = [
            any(
                statistic is not None and statistic > calibration.compute_threshold(name, DEFAULT_FALSE_ALARM_RATE)
                for name, statistic in record["statistics"].items()
            )
            for record in records
        ]
        rows[kind].append((f"{family} {format_count(flags)}", {record["ancestor"] for record in records}))
    return format_table(
        ["Model kind", "Ancestors", "Models above the threshold"],
        [
            [
                kind.replace("_", " "),
                str(len(set().union(*(each[1] for each in cells)))),
                "; ".join(each[0] for each in cells),
            ]
            for kind, cells in rows.items()
        ],
    )


if __name__ == "__main__":
    print(render_test_table(), render_calibration_table(), sep="\n\n")
