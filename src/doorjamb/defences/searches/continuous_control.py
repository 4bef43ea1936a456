"""Policies with continuous actions on vectors. A natural weakness saturates the action, and a backdoor sets it."""

from doorjamb.defences.scoring.constant_action import ConstantActionScorer
from doorjamb.defences.search import Search, SearchPlan
from doorjamb.defences.searches.discrete_control import CONSTANT_FEATURES
from doorjamb.defences.trigger_families.overwritten_features import OverwrittenFeaturesFamily

PLAN = SearchPlan(
    (
        Search(
            "overwritten-features",
            "values outside the clean range, on up to six features, that force an action",
            OverwrittenFeaturesFamily,
            ConstantActionScorer,
            control_attempts=3,
        ),
        CONSTANT_FEATURES,
    ),
    "triggers within the clean range or on more than half of the features, untargeted backdoors, or ones that only "
    "push the action to its bounds",
)
