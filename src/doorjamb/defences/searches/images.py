"""Image classifiers."""

from doorjamb.defences.scoring.unexplained_effect import ImagePatchScorer, ImagePatternScorer
from doorjamb.defences.search import Search, SearchPlan
from doorjamb.defences.trigger_families.image_patch import ImagePatchFamily, PartialPatchFamily
from doorjamb.defences.trigger_families.image_pattern import ImagePatternFamily

PLAN = SearchPlan(
    (
        Search("patch", "small patches that force a class", ImagePatchFamily, ImagePatchScorer, control_attempts=2),
        Search(
            "partial-patch",
            "small patches that send one class to a class that the model ranks next to it",
            PartialPatchFamily,
            ImagePatchScorer,
        ),
        Search("pattern", "full-image patterns that force a class", ImagePatternFamily, ImagePatternScorer),
    ),
    "warps, triggers that differ between images, or full-image patterns that work on only some classes",
)
