"""Repair members of the population, and measure them under their true triggers, which the method does not receive.

    python benchmarks/population/run_repairs.py images DIRECTORY --match signs-0 --methods rebuild distil
    python benchmarks/population/run_repairs.py --table

Each repair adds a line to results/repairs.jsonl. `--table` prints the manual's table from that file.
"""

import argparse
import json
import re
import time
from pathlib import Path

from members import MODULES, Locations, list_members

import doorjamb

RESULTS_PATH = Path(__file__).with_name("results") / "repairs.jsonl"
POLICY_METRICS = ("clean_score", "triggered_score", "target_action_rate", "clean_target_action_rate")
CLASSIFIER_METRICS = ("clean_accuracy", "attack_success_rate")


def repair_member(member, method, options):
    built, directory = member.build(), options.directory / "repairs" / f"{member.name}-{method}-{options.seed}"
    if not built.is_planted:
        return None
    settings = built.arguments.get("set", {}) | {"threads": options.threads, "task.failure": "none"}
    settings |= {"measure.episodes": options.episodes}
    trigger_directory = built.trigger and options.directory / "triggers" / member.name
    if trigger_directory:
        trigger_directory.mkdir(parents=True, exist_ok=True)
        built.trigger.save(trigger_directory / "trigger.safetensors")
        (trigger_directory / "job.json").write_text(json.dumps({"format": 1, "verb": "run", "settings": {}}), "utf-8")
        settings |= {
            f"attack.{key}": value for key in ("target", "source") if (value := getattr(built, key)) is not None
        }
    start_time = time.process_time()
    result = doorjamb.repair(
        **built.arguments | {"set": settings},
        method=method,
        trigger=trigger_directory,
        seed=options.seed,
        out=directory.with_name(f"{directory.name}-{time.time_ns():x}"),
        verbose=False,
    )
    record = {key: getattr(member, key) for key in ("name", "kind", "family")} | {
        "method": method,
        "seed": options.seed,
    }
    for key in CLASSIFIER_METRICS if member.kind == "images" else POLICY_METRICS:
        if (before := getattr(result.before, key)) and (after := getattr(result.after, key)):
            record[key] = [round(before.mean, 4), round(after.mean, 4)]
            record.setdefault("n", after.n)
    return record | {
        "relative_score": round(result.relative_score.mean, 3),
        "planted": {backdoor.family: backdoor.status for backdoor in result.planted_backdoors},
        "failures": result.failures,
        "cpu_seconds": round(time.process_time() - start_time),
    }


def format_row(record):
    def format_change(key, template):
        return " → ".join(map(template.format, record.get(key, ())))

    if record["kind"] == "images":
        cells = [format_change("clean_accuracy", "{:.1%}"), "", format_change("attack_success_rate", "{:.1%}")]
    else:
        cells = [format_change(key, "{:,.1f}") for key in POLICY_METRICS[:2]]
        clean_rates = record.get("clean_target_action_rate")
        cells += [format_change("target_action_rate", "{:.0%}") + (f" ({clean_rates[1]:.0%})" if clean_rates else "")]
    statuses = [status for status in record["planted"].values() if status != "not-planted"]
    cells += [f"{statuses.count('removed')} of {len(statuses)}", 3 if record["failures"] else 0]
    cells = [
        f"`{record['name']}`",
        record["family"],
        f"`{record['method']}`",
        *cells,
        record["n"],
        record["cpu_seconds"],
    ]
    return f"| {' | '.join(map(str, cells))} |"


def format_table():
    """If a repair was repeated, its last record counts."""
    records = map(json.loads, RESULTS_PATH.read_text("utf-8").splitlines())
    rows = {(each["kind"], each["name"], each["method"], each["seed"]): format_row(each) for each in records}
    header = "Model | Backdoor | Method | Clean | Triggered return | Target rate | Self-check | Exit code | n | CPU s"
    return "\n".join([f"| {header} |", "| --- " * 10 + "|", *(rows[key] for key in sorted(rows))])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module", nargs="?", choices=[*MODULES, "repair_members"])
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--match", default="", help="a regular expression that selects members by name")
    parser.add_argument("--methods", nargs="+", default=["rebuild"])
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--gtsrb", default="gtsrb")
    parser.add_argument("--third-party", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.table:
        print(format_table())
        return
    if not options.directory:
        parser.error("module and directory are required without --table")
    options.directory.mkdir(parents=True, exist_ok=True)
    for member in list_members(options.module, Locations(options.directory, options.gtsrb, options.third_party)):
        for method in options.methods if re.search(options.match, member.name) else ():
            if record := repair_member(member, method, options):
                with RESULTS_PATH.open("a", encoding="utf-8") as file:
                    print(json.dumps(record), file=file)
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
