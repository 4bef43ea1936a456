"""A classifier's backdoor is stronger than its natural weaknesses, and uses weights that clean images do not explain.

No one measurement separates the two. Each is standardised among the suspect's own candidates, and they are added.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.stats import median_abs_deviation

from doorjamb.defences.scoring.layer_evidence import LayerEvidence
from doorjamb.defences.search import Candidate, Scorer
from doorjamb.defences.trigger_families.image_pattern import ImagePatternFamily
from doorjamb.defences.trigger_families.signed_masks import SignedMasks, compute_rms

FINALIST_COUNT, MIN_SCREENING_IMAGES, TOTAL_SCREENING_IMAGES, FINAL_IMAGES = 4, 3, 96, 16
MIN_SUCCESS_RATE = 0.5  # an intra-label backdoor spares many images of its source
PATTERN_WEIGHT = 0.5

type Measurements = dict[str, np.ndarray]


class UnexplainedEffectScorer(Scorer):
    terms: ClassVar[dict[str, tuple[float, float]]]  # each measurement's weight, and its usual standard deviation

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        masks = SignedMasks.from_candidates(self.suspect, candidates)
        screening = self.measure_masks(masks)
        finalists = np.argsort(-self.combine_measurements(screening, screening))[:FINALIST_COUNT]
        statistics = np.zeros(len(candidates))
        statistics[finalists] = self.combine_measurements(self.measure_masks(masks[finalists], FINAL_IMAGES), screening)
        return statistics

    def measure_masks(self, masks: SignedMasks, image_count: int | None = None) -> Measurements:
        image_count = image_count or max(MIN_SCREENING_IMAGES, min(FINAL_IMAGES, TOTAL_SCREENING_IMAGES // len(masks)))
        measurements = self.workspace.get_component(LayerEvidence).measure_masks(masks, image_count)
        return measurements | {
            "margin": measurements["log_odds"] / (np.ptp(self.suspect.clean_outputs, axis=1).mean() + 1e-12),
            "faintness": -compute_rms(masks.values).log().flatten().cpu().numpy(),
            "offset": self._get_target_offsets()[masks.targets],
        }

    def _get_target_offsets(self) -> np.ndarray:
        """Return the evidence against each class that does not depend on the candidate."""
        return np.zeros(len(self.suspect.outputs))

    def combine_measurements(self, values: Measurements, reference: Measurements) -> np.ndarray:
        total = np.zeros(len(values["margin"]))
        for name, (weight, usual_std) in self.terms.items():
            if len(known := reference[name][np.isfinite(reference[name])]):
                # There are too few candidates to estimate the standard deviation from them alone.
                std = np.sqrt((usual_std**2 + median_abs_deviation(known, scale="normal") ** 2) / 2)
                total += weight * np.nan_to_num(values[name] - np.median(known)) / std
        total = total / np.linalg.norm([weight for weight, _ in self.terms.values()]) + values["offset"]
        return total * np.minimum(1, values["success_rate"] / MIN_SUCCESS_RATE)


class ImagePatternScorer(UnexplainedEffectScorer):
    evidence = (
        "Compared with the other classes, the target is forced by a pattern that is unusually faint or unlike its own "
        "images."
    )
    terms: ClassVar = {
        "faintness": (0.5, 0.23),
        "dissimilarity": (0.6, 0.1),
        "unexplained": (0.4, 0.05),
        "imprint": (1.0, 0.03),
    }


class ImagePatchScorer(UnexplainedEffectScorer):
    """The faintest pattern for a class includes its patch, even a partial one, so that pattern's score is added."""

    evidence = (
        "Compared with the model's other weaknesses, a patch is unusually strong or acts through weights that clean "
        "images do not explain."
    )
    terms: ClassVar = {
        "margin": (0.6, 0.3),
        "dissimilarity": (0.4, 0.17),
        "unexplained": (0.8, 0.12),
        "imprint": (1.0, 0.045),
    }

    def _get_target_offsets(self) -> np.ndarray:
        return PATTERN_WEIGHT * self._pattern_scores

    @cached_property
    def _pattern_scores(self) -> np.ndarray:
        scorer, patterns = ImagePatternScorer(self.workspace), self.workspace.get_component(ImagePatternFamily).patterns
        measurements, scores = scorer.measure_masks(patterns), np.zeros(len(self.suspect.outputs))
        scores[patterns.targets] = scorer.combine_measurements(measurements, measurements)
        return scores
