"""`distil` for classifiers."""

import dataclasses

import numpy as np
import torch
from torch import nn

from doorjamb.config.audit import DEFAULT_FALSE_ALARM_RATE
from doorjamb.defences.base import Suspect
from doorjamb.defences.calibration import load_calibration
from doorjamb.defences.repair.augmentations import MixedAugmentation, PatchAugmentation, RecoveredTriggerAugmentation
from doorjamb.defences.repair.distillation import DistillationLearner
from doorjamb.defences.search import Candidate, Workspace
from doorjamb.defences.searches.images import PLAN
from doorjamb.defences.trigger_families.signed_masks import SignedMasks, apply_signed_masks, compute_rms

BATCH_SIZE = 64
BLEND_RMS = 0.05
MIN_CANDIDATE_SCORE = 0.8  # unlearning natural weaknesses costs accuracy


def distil_classifier(suspect: Suspect, steps: int, learning_rate: float) -> nn.Module:
    searched = dataclasses.replace(suspect, report=lambda fraction: suspect.report(0.5 * fraction))
    teacher = dataclasses.replace(suspect, report=lambda fraction: suspect.report(0.5 + 0.5 * fraction))
    learner = DistillationLearner(teacher, steps, BATCH_SIZE, learning_rate)
    candidates = _find_candidates(searched)
    targets = np.array([candidate.target for candidate in candidates[:2]])
    recovered = RecoveredTriggerAugmentation(suspect, [candidate.trigger for candidate in candidates])
    blends = AdversarialBlendAugmentation(dataclasses.replace(suspect, module=learner.network), targets)
    return learner.train_student(MixedAugmentation(recovered, PatchAugmentation(suspect), blends))


def _find_candidates(suspect: Suspect) -> list[Candidate]:
    """Return the audit's two best candidates, and up to four more that score near its threshold."""
    workspace, calibration, scored = Workspace(suspect), load_calibration("images"), []
    for index, search in enumerate(PLAN.searches):
        candidates, statistics = search.score_suspect(workspace)
        scores = statistics / calibration.compute_threshold(search.name, DEFAULT_FALSE_ALARM_RATE)
        scored += [(score, search.family, candidate) for score, candidate in zip(scores, candidates, strict=True)]
        suspect.report((index + 1) / len(PLAN.searches))
    scored.sort(key=lambda row: -row[0])
    selected = scored[:2] + [row for row in scored[2:6] if row[0] >= MIN_CANDIDATE_SCORE]
    return [workspace.get_component(family).refine_candidate(candidate) for _, family, candidate in selected]


class AdversarialBlendAugmentation:
    """Noise, and for each of `targets` a faint full-image pattern that is optimised against `student` at each step."""

    def __init__(self, student: Suspect, targets: np.ndarray) -> None:
        self._blends, self._rng = SignedMasks.from_targets(student, targets), student.rng

    def apply_triggers(self, batch: np.ndarray) -> np.ndarray:
        rng, values = self._rng, self._blends.values
        values = 0.97 * values + 0.3 * BLEND_RMS * self._blends.compute_gradients(6)[0]
        self._blends = self._blends.replace_values(
            (values * (BLEND_RMS / compute_rms(values)).clamp(max=1)).clamp(-1, 1)
        )
        masks = self._blends.values.cpu().numpy()[rng.integers(len(values), size=len(batch))]
        for row in np.flatnonzero(rng.random(len(batch)) < 0.4):
            impulses = rng.choice([-1, 1], batch.shape[2:]) * (rng.random(batch.shape[2:]) < 0.08 * rng.random())
            masks[row] = impulses if rng.random() < 0.5 else 0.15 * rng.random() * rng.uniform(-1, 1, batch.shape[1:])
        return apply_signed_masks(torch.from_numpy(batch), torch.from_numpy(masks)).round().numpy().astype(batch.dtype)

    def record_losses(self, losses: np.ndarray) -> None:
        pass
