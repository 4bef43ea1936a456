"""Policies with discrete actions on vectors. Any feature in use can force an action, so the evidence is weak."""

from doorjamb.defences.scoring.extrapolation import ExtrapolationScorer
from doorjamb.defences.scoring.wiring import WiringScorer
from doorjamb.defences.search import Search, SearchPlan
from doorjamb.defences.trigger_families.constant_features import ConstantFeaturesFamily
from doorjamb.defences.trigger_families.single_features import SingleFeatureFamily

CONSTANT_FEATURES = Search(
    "constant-features",
    "triggers in features that are constant in clean episodes",
    ConstantFeaturesFamily,
    WiringScorer,
)
PLAN = SearchPlan(
    (
        CONSTANT_FEATURES,
        Search(
            "single-feature",
            "values of one feature, outside its clean range, that force an action against that feature's trend",
            SingleFeatureFamily,
            ExtrapolationScorer,
        ),
    ),
    "triggers that push the way that a feature naturally does, combine several varying features, or lie within the "
    "clean range",
)
