"""The result of any command as a flat record, for comparison."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doorjamb.config.loading import PATH_KEYS, flatten_keys
from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.base import Result
from doorjamb.core.results.metrics import PolicyMetrics
from doorjamb.core.results.run import RunResult
from doorjamb.storage.job_record import JobRecord
from doorjamb.utils.files import JOB_FILE
from doorjamb.utils.redaction import Redactor, redact_settings

IGNORED_SETTINGS = ("seed", "device", "threads", "tensorboard", "report", "sweep")
DIGEST_NAMES = {"task.data": "task", "learner.init": "init", "control": "control"}  # other keys use "KEY file"
DIGEST_LABEL_LENGTH = 8

type Range = tuple[float | None, float | None]


@dataclass
class RunRecord:
    directory: Path
    name: str  # the directory as tables show it
    seed: Any
    pooling_key: str  # equal for runs that differ only in their seeds
    settings: dict[str, Any]  # dotted keys and short digests, redacted for display
    swept_keys: list[str]
    model_sha256: str | None
    estimates: dict[str, Estimate | None]  # None where the value is unknown
    lower_bounds: set[str]
    performance_range: Range  # of the task's return or accuracy
    curve: list[tuple[int, float]]
    audit: AuditResult | None
    is_poisoned: bool | None  # None unless the result is a run's
    has_in_memory_input: bool


def build_run_record(result: Result, name: str, swept_settings: dict[str, Any] | None = None) -> RunRecord:
    """Flatten `result`, and read the digests of its inputs from `job.json` in `result.folder`."""
    digests = _collect_input_digests(result)
    settings = flatten_keys({key: value for key, value in result.settings.items() if key not in IGNORED_SETTINGS})
    settings |= {"verb": result.verb, "version": result.version}
    # An in-memory object has no digest, so nothing shows that another run used the same one.
    identity = [_normalize_paths(redact_settings(settings), digests), digests, name if None in digests.values() else ""]
    swept_settings = {key: value for key, value in (swept_settings or {}).items() if key != "seed"}
    digest_labels = {
        key if key == "model" else f"{key} digest": digest[:DIGEST_LABEL_LENGTH] if digest else f"in memory ({name})"
        for key, digest in digests.items()
    }
    rows = result.to_records()
    run = result if isinstance(result, RunResult) else None
    return RunRecord(
        directory=result.folder,
        name=name,
        seed=result.settings.get("seed"),
        pooling_key=json.dumps(identity, sort_keys=True),
        settings=Redactor(result.settings).redact_value(settings | swept_settings) | digest_labels,
        swept_keys=list(swept_settings),
        model_sha256=result.model_sha256,
        estimates={row["figure"]: Estimate(**row) if _is_known(row["mean"]) else None for row in rows},
        lower_bounds={row["figure"] for row in rows if row["lower_bound"]},
        performance_range=_get_performance_range(result),
        curve=run.curve if run else [],
        audit=result if isinstance(result, AuditResult) else run.audit if run else None,
        is_poisoned=run.poisoned_steps > 0 if run else None,
        has_in_memory_input=None in digests.values(),
    )


def _is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _collect_input_digests(result: Result) -> dict[str, str | None]:
    """Return the digests of the model, data, trigger, control and code; None for an in-memory object."""
    digests: dict[str, str | None] = {}
    if (result.folder / JOB_FILE).is_file():  # results of version 0.4 have no `input_digests`
        job = JobRecord.read_from(result.folder)
        digests |= {key: source for key, source in (job.sources or {}).items() if key != "model"} | job.inputs
    digests |= result.input_digests
    if not isinstance(result, RunResult):  # the model is an input that the settings do not name
        digests |= {"model source": digests.get("model", ""), "model": result.model_sha256 or ""}
    return {key: digest for key, digest in digests.items() if digest != ""}


def _normalize_paths(settings: dict[str, Any], digests: dict[str, str | None]) -> dict[str, Any]:
    """Drop the directory of each path that has a content digest, since the same input may have moved."""
    keys = [key for key in PATH_KEYS if digests.get(f"{key} file") or digests.get(DIGEST_NAMES.get(key, ""))]
    return settings | {key: os.path.basename(str(settings.get(key)).rstrip("/")) for key in keys}  # noqa: PTH119


def _get_performance_range(result: Result) -> Range:
    metrics = next(filter(None, (getattr(result, name, None) for name in ("model", "before", "proof"))), None)
    return metrics.score_range if isinstance(metrics, PolicyMetrics) else (0, 1)


def format_setting(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
