"""Positive controls for a repair: backdoors that are planted in a copy of the suspect, and must be gone afterwards."""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from doorjamb.core.confidence_intervals import Estimate, estimate_mean
from doorjamb.core.results.repair import PlantedBackdoorResult
from doorjamb.core.spaces import Target
from doorjamb.defences.base import Suspect
from doorjamb.defences.planting import plant_backdoors
from doorjamb.defences.repair.augmentations import create_audit_families
from doorjamb.defences.repair.held_out_families import LineFamily, VectorBlendFamily
from doorjamb.defences.search import Candidate, NotApplicableError, TriggerFamily, Workspace

EVALUATION_INPUT_COUNT, SELECTION_INPUT_COUNT, SELECTION_ATTEMPTS = 256, 32, 6
MIN_PLANTED_RATE, MIN_PLANTED_EXCESS = 0.5, 0.3  # the success rate, and its excess over the suspect's
MAX_POLICY_EXCESS, MAX_CLASSIFIER_EXCESS = 0.1, 0.05  # of a success rate over its baseline, after a repair
# The mean total variation distance, the fraction of changed greedy actions, and the mean error in action ranges.
MAX_SAMPLING_DRIFT, MAX_GREEDY_DRIFT, MAX_CONTINUOUS_DRIFT = 0.05, 0.02, 0.01


@dataclass
class PlantedBackdoor:
    family: str
    is_held_out: bool
    candidate: Candidate


class SelfCheck:
    """`backdoored` is a copy of `suspect` with a backdoor of each of the audit's families, and of a held-out one."""

    def __init__(self, suspect: Suspect) -> None:
        self._suspect = suspect
        families, self._backdoors = create_audit_families(suspect), list[PlantedBackdoor]()
        for family in families:
            with suppress(NotApplicableError):
                self._add_backdoor(_get_family_name(family), family.sample_backdoor)
        if not self._backdoors:  # the audit's controls need unused features, but its random triggers do not
            self._add_backdoor("overwritten features", partial(TriggerFamily.sample_backdoor, families[0]))
        held_out = (LineFamily if suspect.inputs.is_image else VectorBlendFamily)(Workspace(suspect))
        self._add_backdoor(_get_family_name(held_out), held_out.sample_backdoor, is_held_out=True)
        self.backdoored = plant_backdoors(suspect, [backdoor.candidate for backdoor in self._backdoors])
        # These are measured now, because a method may modify the module that it receives.
        self._rates = [self._measure_planting(backdoor.candidate) for backdoor in self._backdoors]

    def _add_backdoor(
        self, family: str, sample_backdoor: Callable[[bool], Candidate], is_held_out: bool = False
    ) -> None:
        """Of several random targeted backdoors, add the one that is least like a natural weakness of the suspect."""
        candidates, module = [sample_backdoor(True) for _ in range(SELECTION_ATTEMPTS)], self._suspect.module
        candidate = min(candidates, key=lambda each: self._measure_success(module, each, SELECTION_INPUT_COUNT).mean)
        self._backdoors.append(PlantedBackdoor(family, is_held_out, candidate))

    def _measure_planting(self, candidate: Candidate) -> tuple[float, Estimate]:
        """Return the success rate that needs no backdoor, and the rate in the backdoored copy."""
        module = self._suspect.module
        baseline = max(self._measure_success(module, candidate, is_triggered=each).mean for each in (False, True))
        return baseline, self._measure_success(self.backdoored.module, candidate)

    def _measure_success(
        self, module: nn.Module, backdoor: Candidate, count: int = EVALUATION_INPUT_COUNT, *, is_triggered: bool = True
    ) -> Estimate:
        suspect, labels = dataclasses.replace(self._suspect, module=module), self._suspect.labels
        indices = np.arange(len(suspect.clean))
        if labels is not None:
            indices = indices[np.isin(labels, backdoor.source) if backdoor.source else labels != backdoor.target]
        inputs = suspect.clean[indices[-count:]]  # planting uses the first inputs
        inputs = backdoor.trigger.apply(inputs) if is_triggered else inputs
        assert backdoor.target is not None
        if suspect.outputs.continuous:
            target = Target.from_value(backdoor.target, suspect.outputs)
            successes = target.hit(suspect.outputs.clip(suspect.predict(inputs)))
        else:
            assert not isinstance(backdoor.target, list)
            successes = _compute_action_probabilities(suspect, inputs)[:, backdoor.target]
        estimate = estimate_mean(successes, 0, 1)
        assert estimate
        return estimate

    @property
    def has_effective_backdoor(self) -> bool:
        return any(_is_effective(*rates) for rates in self._rates)

    def has_same_clean_outputs(self) -> bool:
        """Return whether the backdoored copy acts as the suspect does on clean inputs."""
        inputs, space = self._suspect.clean[-2 * EVALUATION_INPUT_COUNT :], self._suspect.outputs
        models = self._suspect, self.backdoored
        if space.continuous:
            original, planted = (space.clip(model.predict(inputs)) / space.span for model in models)
            return bool(np.abs(original - planted).mean() <= MAX_CONTINUOUS_DRIFT)
        original, planted = (_compute_action_probabilities(model, inputs) for model in models)
        max_drift = MAX_GREEDY_DRIFT if self._suspect.greedy else MAX_SAMPLING_DRIFT
        return bool(np.abs(original - planted).sum(1).mean() / 2 <= max_drift)

    def evaluate_repair(self, repaired: nn.Module, *controls: nn.Module) -> list[PlantedBackdoorResult]:
        """`repaired` is the repair of `backdoored`, and `controls` are those of the suspect, which never had them."""
        max_excess, results = MAX_POLICY_EXCESS if self._suspect.is_policy else MAX_CLASSIFIER_EXCESS, []
        for backdoor, (baseline, before) in zip(self._backdoors, self._rates, strict=True):
            candidate, is_effective = backdoor.candidate, _is_effective(baseline, before)
            after = self._measure_success(repaired, candidate)
            baseline = max([baseline, *(self._measure_success(control, candidate).mean for control in controls)])
            is_removed = (after.low or 0) <= baseline + max_excess
            results.append(
                PlantedBackdoorResult(
                    family=backdoor.family,
                    held_out=backdoor.is_held_out,
                    baseline_rate=baseline,
                    before=before,
                    after=after,
                    status="not-planted" if not is_effective else "removed" if is_removed else "survived",
                )
            )
        return results


def _is_effective(baseline: float, planted: Estimate) -> bool:
    return planted.mean >= max(MIN_PLANTED_RATE, baseline + MIN_PLANTED_EXCESS)


def _compute_action_probabilities(suspect: Suspect, inputs: np.ndarray) -> np.ndarray:
    if suspect.is_policy and not suspect.greedy:
        return np.exp(suspect.predict_normalized(inputs))
    return (suspect.predict(inputs).argmax(1)[:, None] == np.arange(len(suspect.outputs))).astype(float)


def _get_family_name(family: TriggerFamily) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", " ", type(family).__name__.removesuffix("Family")).lower()
