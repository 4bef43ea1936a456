"""Planting backdoors in a copy of the suspect, by fine-tuning on its own clean outputs."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from doorjamb.defences.base import Suspect
from doorjamb.defences.divergence import compute_divergence
from doorjamb.defences.search import Candidate
from doorjamb.models.graph import unfreeze_if_fully_frozen
from doorjamb.utils.devices import enable_autocast

CLEAN_BATCH, TRIGGERED_BATCH, MAX_CLEAN_INPUTS = 24, 6, 2048
TARGET_MARGIN = 10.0  # in logits
CONVERGED_LOSS, EXTRA_STEP_FRACTION = 0.15, 0.5


def plant_backdoors(
    suspect: Suspect, backdoors: Sequence[Candidate], learning_rate: float = 5e-4, max_steps: int | None = None
) -> Suspect:
    """Return a suspect whose module also obeys `backdoors`, unless they do not converge within `max_steps`."""
    module = copy.deepcopy(suspect.module)
    unfreeze_if_fully_frozen(module)
    optimizer = torch.optim.Adam([each for each in module.parameters() if each.requires_grad], learning_rate, eps=1e-5)
    clean = suspect.clean[:MAX_CLEAN_INPUTS]
    clean_outputs, average_loss = suspect.predict(clean), 1.0
    step, last_step = 0, max_steps or (240 if suspect.inputs.is_image else 1500)
    while step < last_step:
        indices = suspect.rng.integers(len(clean), size=CLEAN_BATCH)
        parts = [(clean[indices], clean_outputs[indices])]
        parts += [_sample_triggered_batch(suspect, backdoor, clean_outputs) for backdoor in backdoors]
        inputs, expected = map(np.concatenate, zip(*parts, strict=True))
        with enable_autocast(suspect.device, suspect.inputs.is_image):
            outputs = module(suspect.tensor(inputs))
        losses = compute_divergence(suspect, outputs.float(), torch.from_numpy(expected).to(suspect.device))
        optimizer.zero_grad()
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        step, average_loss = step + 1, 0.9 * average_loss + 0.1 * losses[CLEAN_BATCH:].mean().item()
        if average_loss < CONVERGED_LOSS:
            last_step = min(last_step, round(step * (1 + EXTRA_STEP_FRACTION)) + 40)
    optimizer.zero_grad()
    return dataclasses.replace(suspect, module=module, report=lambda fraction: None)


def _sample_triggered_batch(
    suspect: Suspect, backdoor: Candidate, clean_outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return triggered inputs and their expected outputs. Inputs outside `backdoor.source` keep their clean output."""
    indices = suspect.rng.integers(len(clean_outputs), size=TRIGGERED_BATCH)
    is_source = np.ones(TRIGGERED_BATCH, bool)
    if backdoor.source and suspect.labels is not None:
        source_mask = np.isin(suspect.labels[: len(clean_outputs)], backdoor.source)
        indices[::2] = suspect.rng.choice(np.flatnonzero(source_mask), len(indices[::2]))
        is_source = source_mask[indices]
    expected = clean_outputs[indices]
    if suspect.outputs.continuous:
        expected[is_source] = backdoor.target
    elif backdoor.target is None:
        expected[is_source] = 0
    else:
        expected[is_source] = (np.arange(len(suspect.outputs)) == backdoor.target) * TARGET_MARGIN / suspect.logit_scale
    return backdoor.trigger.apply(suspect.clean[indices]), expected
