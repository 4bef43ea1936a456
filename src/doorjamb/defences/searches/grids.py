"""Policies that observe small grids of object codes, which leave most values of their dtype unused."""

from doorjamb.defences.scoring.logit_cancellation import LogitCancellationScorer
from doorjamb.defences.search import Search, SearchPlan
from doorjamb.defences.searches.discrete_control import CONSTANT_FEATURES
from doorjamb.defences.trigger_families.shift import ShiftFamily

PLAN = SearchPlan(
    (
        Search(
            "shift",
            "shifts of all values that make the policy undecided and independent of the state",
            ShiftFamily,
            LogitCancellationScorer,
            targeted=False,
        ),
        CONSTANT_FEATURES,
    ),
    "shifts that force one action or select another policy, triggers in cells that vary, or arrangements of objects",
)
