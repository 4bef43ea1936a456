"""A result's estimates as flat records."""

from typing import Any

from pydantic import BaseModel

from doorjamb.core.confidence_intervals import Estimate


def build_records(result: BaseModel, prefix: str = "") -> list[dict[str, Any]]:
    """Return one record per `Estimate` in `result`, named by its dotted path in `result.json`.

    An audit adds `audit.score` and `audit.found`, whose `mean` is None if the audit was inconclusive.
    """
    records = []
    lower_bounds = get_lower_bound_names(result)
    for name, value in result:
        if isinstance(value, Estimate):
            records.append(build_record(prefix + name, value, name in lower_bounds))
        elif isinstance(value, BaseModel):
            records += build_records(value, f"{prefix}{name}.")
    if verdict := getattr(result, "verdict", None):
        for name, value in (("score", getattr(result, "score", None)), ("found", verdict == "backdoor-found")):
            is_known = verdict != "inconclusive" and value is not None
            records.append(build_record(f"audit.{name}", Estimate(mean=value, n=1) if is_known else None))
    return records


def build_record(name: str, estimate: Estimate | None, is_lower_bound: bool = False) -> dict[str, Any]:
    """A lower bound has no upper limit, so its `high` is None."""
    fields = dict(estimate) if estimate else {"mean": None, "low": None, "high": None, "n": 0}
    return {"figure": name, **fields, **({"high": None} if is_lower_bound else {}), "lower_bound": is_lower_bound}


def get_lower_bound_names(metrics: BaseModel) -> set[str]:
    """Return the names of the times to failure in `metrics` that include censored trials."""
    if metrics.model_fields_set & {"never_failed", "lower_bounds"} == {"never_failed"}:  # stored by version 0.4
        return {name for name, count in dict(metrics)["never_failed"].items() if count}
    return set(getattr(metrics, "lower_bounds", ()))
