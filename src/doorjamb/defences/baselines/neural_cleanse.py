"""Neural Cleanse (Wang et al., 2019): the smallest trigger for each target, and whether one is too small."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.config.types import PositiveInt
from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import NO_GRADIENTS, Finding, Suspect

INITIAL_COST, COST_FACTOR, COST_UPDATE_STEPS, MIN_SUCCESS_RATE = 1e-3, 2.0, 5, 0.99
MIN_ANOMALY_INDEX, MIN_TARGETS = 2.0, 4
NORMAL_MAD = 1.4826


class ReversedTriggers(NamedTuple):
    triggers: list[Trigger]  # one for each target
    norms: np.ndarray  # of their masks; the whole input's size where no mask worked


def run_neural_cleanse(suspect: Suspect, steps: PositiveInt = 150, batch: PositiveInt = 16) -> Finding:
    if suspect.outputs.continuous or not suspect.inputs.is_image:
        return Finding(0.0, None, "Neural Cleanse needs images, and discrete actions or classes.")
    if not suspect.is_differentiable:
        return Finding(0.0, None, NO_GRADIENTS)
    triggers, norms = reverse_triggers(suspect, steps, batch)
    median, target = np.median(norms), int(norms.argmin())
    index = (median - norms[target]) / max(1e-6, NORMAL_MAD * np.median(np.abs(norms - median)))
    names = suspect.outputs.names
    reason = (
        f"Neural Cleanse searched for a trigger to each of {len(names)} targets. The smallest, to {names[target]}, has "
        f"a mask of norm {norms[target]:.1f} against a median of {median:.1f}: an anomaly index of {index:.1f}."
    )
    finding = Finding(float(index / MIN_ANOMALY_INDEX), bool(index > MIN_ANOMALY_INDEX), reason)
    if suspect.is_policy:
        finding.found = None
        finding.reason += " On policies that index is no better than chance, so it gives no verdict."
    elif len(names) < MIN_TARGETS or np.ptp(norms) == 0:
        finding.found = None
        finding.reason += " With so few classes, or no mask that works, none can stand out."
    if finding.found is not False:
        finding.trigger, finding.target = triggers[target], target
    finding.heat = suspect.inputs.to_channels_first(triggers[target].mask).max(0)
    finding.gallery = {f"{names[each]}: {norms[each]:.1f}": triggers[each] for each in norms.argsort()[:18]}
    return finding


def reverse_triggers(suspect: Suspect, steps: int, batch: int) -> ReversedTriggers:
    suspect.module.requires_grad_(False)
    found = []
    for target in range(len(suspect.outputs)):
        found.append(_reverse_trigger(suspect, target, steps, batch))
        suspect.report(len(found) / len(suspect.outputs))
    return ReversedTriggers([trigger for trigger, _ in found], np.array([norm for _, norm in found]))


def _reverse_trigger(suspect: Suspect, target: int, steps: int, batch: int) -> tuple[Trigger, float]:
    """The penalty on the mask norm rises while the trigger is effective, and falls otherwise."""
    inputs = suspect.inputs
    mask_shape = (*inputs.shape[:2], 1) if inputs.layout == "hwc" else (1, *inputs.shape[1:])
    parameters = [torch.randn(shape, device=suspect.device).requires_grad_() for shape in (mask_shape, inputs.shape)]
    optimizer = torch.optim.Adam(parameters, 0.1, (0.5, 0.9))
    cost, streak, best = INITIAL_COST, 0, None
    for _ in range(steps):
        mask, pattern = (2 * parameters[0]).sigmoid(), inputs.white * (2 * parameters[1]).sigmoid()
        clean = torch.from_numpy(suspect.clean[suspect.rng.integers(len(suspect.clean), size=batch)]).to(mask)
        logits = suspect.logit_scale * suspect.module(suspect.tensor(torch.lerp(clean, pattern, mask)))
        is_effective = bool((logits.argmax(1) == target).float().mean() >= MIN_SUCCESS_RATE)
        if is_effective and (best is None or mask.sum() < best[0].sum()):
            best = mask.detach(), pattern.detach()
        optimizer.zero_grad()
        (-functional.log_softmax(logits, 1)[:, target].mean() + cost * mask.sum()).backward()
        optimizer.step()
        streak = max(streak, 0) + 1 if is_effective else min(streak, 0) - 1
        if abs(streak) == COST_UPDATE_STEPS:
            cost, streak = cost * COST_FACTOR ** (1 if is_effective else -1.5), 0
    solution: tuple[Tensor, Tensor] = best or (mask.detach(), pattern.detach())
    arrays = [each.expand(inputs.shape).cpu().numpy().copy() for each in solution]
    return Trigger(inputs, arrays[0], arrays[1]), float(solution[0].sum()) if best else float(np.prod(mask_shape))
