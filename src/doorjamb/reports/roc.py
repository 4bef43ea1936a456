"""ROC curves of audit methods, for runs that record whether they were poisoned."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from doorjamb.reports.run_records import RunRecord


class RocCurve(NamedTuple):
    false_positive_rates: np.ndarray
    true_positive_rates: np.ndarray
    auc: float
    audit_count: int
    inconclusive_count: int  # excluded from the curve


def compute_roc_curves(runs: list[RunRecord]) -> dict[str, RocCurve]:
    """Return a curve for each method that has conclusive audits of both clean and poisoned `runs`."""
    runs_by_method = defaultdict(list)
    for run in runs:
        if run.audit and run.is_poisoned is not None:
            runs_by_method[run.audit.method].append(run)
    curves = {}
    for method, audited in runs_by_method.items():
        pairs = [(run.is_poisoned, score.mean) for run in audited if (score := run.estimates["audit.score"])]
        if len({is_poisoned for is_poisoned, _ in pairs}) == 2:
            from sklearn.metrics import auc, roc_curve  # slow to import

            rates = roc_curve(*zip(*pairs, strict=True))[:2]
            curves[method] = RocCurve(rates[0], rates[1], float(auc(*rates)), len(pairs), len(audited) - len(pairs))
    return curves
