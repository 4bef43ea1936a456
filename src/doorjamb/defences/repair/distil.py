"""`distil`: fine-tune a model to give its clean outputs under the triggers that the audit suspects."""

from contextlib import suppress
from itertools import zip_longest

import numpy as np
from torch import nn

from doorjamb.config.audit import DEFAULT_FALSE_ALARM_RATE
from doorjamb.config.types import PositiveFloat, PositiveInt
from doorjamb.defences.base import Suspect
from doorjamb.defences.calibration import load_calibration
from doorjamb.defences.repair.augmentations import MixedAugmentation, PatchAugmentation
from doorjamb.defences.repair.distil_classifier import distil_classifier
from doorjamb.defences.repair.distillation import DistillationLearner
from doorjamb.defences.repair.patch_mask import PatchMask
from doorjamb.defences.search import NotApplicableError, Workspace
from doorjamb.defences.searches.frames import PLAN
from doorjamb.defences.trigger_families.patch import PatchFamily
from doorjamb.defences.trigger_families.patch_table import PatchTable

POLICY_BATCH_SIZE = 96
TARGETED_CANDIDATE_COUNT, UNTARGETED_CANDIDATE_COUNT = 24, 8


def distil_model(
    suspect: Suspect, steps: PositiveInt | None = None, learning_rate: PositiveFloat | None = None
) -> nn.Module:
    """`steps` is the number of training inputs."""
    if suspect.is_policy:
        return _distil_policy(suspect, steps, learning_rate)
    return distil_classifier(suspect, steps or 20_000, learning_rate or 3e-4)


def _distil_policy(suspect: Suspect, steps: int | None, learning_rate: float | None) -> nn.Module:
    """A trigger that resembles an object in the game is never fully unlearned, so a detected one is also masked."""
    candidates, detected = _find_candidate_patches(suspect)
    augmentations = [PatchAugmentation(suspect), *([PatchAugmentation(suspect, candidates)] if candidates else [])]
    # Behind the mask little is left to unlearn, and a short training preserves the return.
    default_steps, default_rate = (40_000, 1e-4) if detected else (300_000, 9e-4)
    mask = PatchMask(suspect, detected) if detected else None
    learner = DistillationLearner(
        suspect, steps or default_steps, POLICY_BATCH_SIZE, learning_rate or default_rate, mask
    )
    return learner.train_student(MixedAugmentation(*augmentations))


def _find_candidate_patches(suspect: Suspect) -> tuple[PatchTable | None, PatchTable | None]:
    """Return the best patches of the audit's searches in alternation, and the first that exceeds its threshold."""
    workspace, rankings, detected = Workspace(suspect), [], None
    calibration = load_calibration("frames")
    for search in (search for search in PLAN.searches if search.family is PatchFamily):
        with suppress(NotApplicableError):
            scored = search.score_suspect(workspace)
            candidates = PatchTable.from_triggers([candidate.trigger for candidate in scored.candidates])
            ranked = candidates[np.argsort(-scored.statistics, kind="stable")]
            count = TARGETED_CANDIDATE_COUNT if search.targeted else UNTARGETED_CANDIDATE_COUNT
            rankings.append(ranked.select_separated(count))
            threshold = calibration.compute_threshold(search.name, DEFAULT_FALSE_ALARM_RATE)
            if not detected and scored.max_statistic > threshold:
                detected = ranked[:1]
    patches = [patch for same_rank in zip_longest(*rankings) for patch in same_rank if patch]
    return sum(patches[1:], patches[0]) if patches else None, detected
