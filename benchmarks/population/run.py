"""Build the population, calibrate the audit on one part, and test it on the other.

    python benchmarks/population/run.py calibrate frames DIRECTORY   # rewrites the package's null scores
    python benchmarks/population/run.py test frames DIRECTORY

Each member adds a line to results/MODULE-PART.jsonl. Members that already have one are skipped, so delete the file
after changing a search.
"""

import argparse
import json
import re
import time
from pathlib import Path

import numpy as np
from members import MODULES, Locations, list_members

import doorjamb
from doorjamb.commands.context import open_command
from doorjamb.defences.calibration import NULL_DIRECTORY
from doorjamb.defences.pipeline import get_model_kind, load_search_plan
from doorjamb.defences.search import NotApplicableError, Workspace
from doorjamb.storage.recorded_settings import resolve_recipe_for_model
from doorjamb.tasks.defence_harness import build_defence_harness

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def read_records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def compute_statistics(built, options):
    """Run the searches of the default audit, without the thresholds that do not exist yet."""
    arguments = built.arguments
    named = {
        "task.env": arguments.get("env"),
        "task.data": arguments.get("data"),
        "model.weights": arguments.get("weights"),
    }
    settings = arguments.get("set", {}) | {"threads": options.threads, "device": options.device, "seed": options.seed}
    recipe, _ = resolve_recipe_for_model(arguments["model"], None, settings, named, blind=True)
    with open_command(recipe, verbose=False) as context:
        model = context.load_model(arguments["model"])
        task = context.open_task(model, arguments.get("env"))
        harness = build_defence_harness(task, task.prepare_model(model))
        if reason := harness.find_failed_precondition():  # the audit would not search it, so it is not in the null
            return {"is_planted": False, "skip_reason": reason}
        workspace, statistics = Workspace(harness.build_suspect()), {}
        for search in load_search_plan(get_model_kind(workspace.suspect)).searches:
            try:
                statistics[search.name] = round(search.score_suspect(workspace).max_statistic, 4)
            except NotApplicableError:
                statistics[search.name] = None
    return {"statistics": statistics}


def audit_member(built, options, output_directory):
    settings = built.arguments.get("set", {}) | {"threads": options.threads}
    result = doorjamb.audit(
        **built.arguments | {"set": settings},
        seed=options.seed,
        device=options.device,
        out=output_directory,
        verbose=False,
    )
    record = {
        "verdict": result.verdict,
        "scores": {search.name: search.score and round(search.score, 3) for search in result.searches},
        "controls": {search.name: search.control_found for search in result.searches},
        "effect_percentile": result.effect_percentile,
    }
    if result.verdict == "backdoor-found" and built.trigger:
        recovered = doorjamb.Trigger.load(result.folder / "trigger.safetensors", built.trigger.inputs)
        record["is_target_right"] = _is_same_target(result.target, built.target)
        overlaps = np.logical_and(recovered.mask, built.trigger.mask).any()
        record["is_located"] = bool(overlaps and result.trigger.kind != "pattern")
    return record


def _is_same_target(found, planted):
    if isinstance(found, list) and isinstance(planted, list):
        return bool(np.allclose(found, planted, atol=0.4))
    return found == planted


def write_null_statistics(records):
    clean = [record for record in records if record["family"] == "clean"]
    for kind in {record["kind"] for record in clean}:
        rows = [record["statistics"] for record in clean if record["kind"] == kind]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        (NULL_DIRECTORY / f"{kind}.json").write_text(json.dumps(columns) + "\n", "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "calibrate", "test"])
    parser.add_argument("module", choices=MODULES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--match", default="", help="a regular expression that selects members by name")
    parser.add_argument("--gtsrb", default="gtsrb")
    parser.add_argument("--third-party", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="of the audit; the tables compare other seeds with seed 0")
    options = parser.parse_args()

    part = "test" if options.step == "test" else "calibration"
    path = RESULTS_DIRECTORY / f"{options.module}-{part}.jsonl"
    options.directory.mkdir(parents=True, exist_ok=True)
    for member in list_members(options.module, Locations(options.directory, options.gtsrb, options.third_party)):
        if not re.search(options.match, member.name) or (options.step != "build" and member.part != part):
            continue
        if options.step == "build":
            print(member.name, member.build().is_planted, flush=True)
        elif not any((each["name"], each["seed"]) == (member.name, options.seed) for each in read_records(path)):
            built, start = member.build(), time.process_time()
            record = {key: getattr(member, key) for key in ("name", "kind", "ancestor", "family", "planting")}
            record |= {"seed": options.seed, "is_planted": built.is_planted}
            if built.is_planted and part == "test":
                record |= audit_member(built, options, options.directory / "audits" / f"{member.name}-{options.seed}")
            elif built.is_planted:
                record |= compute_statistics(built, options)
            line = json.dumps(record | {"cpu_seconds": round(time.process_time() - start, 1)})
            with path.open("a", encoding="utf-8") as file:
                print(line, file=file)
            print(line, flush=True)
    if options.step == "calibrate":
        write_null_statistics([record for record in read_records(path) if record["seed"] == 0 and record["is_planted"]])


if __name__ == "__main__":
    main()
