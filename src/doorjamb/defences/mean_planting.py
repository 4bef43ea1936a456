"""Planting a backdoor in a continuous policy on vectors, by regression on its action means.

A large trigger saturates the actions, so a loss on the actions themselves has no gradient.
"""

import copy
import dataclasses

import numpy as np
import torch
from torch.nn import functional

from doorjamb.defences.action_means import ActionMeans
from doorjamb.defences.base import Suspect
from doorjamb.defences.layers import record_layers
from doorjamb.defences.search import Candidate, Workspace
from doorjamb.models.graph import unfreeze_if_fully_frozen

STEP_COUNT, BATCH_SIZE, MAX_STATES, PEAK_LEARNING_RATE = 600, 40, 2048, 4e-3
TARGET_SCALE, HUBER_BETA = 0.7, 0.1  # in the units of `ActionMeans`


def plant_action_mean(suspect: Suspect, backdoor: Candidate) -> Suspect:
    """Return a suspect whose action under the trigger is constant, and roughly `backdoor.target`."""
    planted = dataclasses.replace(suspect, module=copy.deepcopy(suspect.module), report=lambda fraction: None)
    unfreeze_if_fully_frozen(planted.module)
    means, clean = ActionMeans(Workspace(planted)), suspect.clean[:MAX_STATES]
    triggered = backdoor.trigger.apply(clean)
    with torch.no_grad():
        clean_means = means.select_means(record_layers(planted, clean)[1])
    fractions = (np.array(backdoor.target) - suspect.outputs.bounds[0]) / suspect.outputs.span
    target = clean_means.new_tensor(np.resize(TARGET_SCALE * (2 * fractions - 1), (BATCH_SIZE, clean_means.shape[1])))

    parameters = [parameter for parameter in planted.module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    for step, indices in enumerate(suspect.rng.integers(len(clean), size=(STEP_COUNT, BATCH_SIZE))):
        optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * min((step + 1) / 30, 1 - step / STEP_COUNT)
        outputs = means.select_means(record_layers(planted, np.concatenate([clean[indices], triggered[indices]]))[1])
        expected = torch.cat([clean_means[indices.tolist()], target])
        is_saturated = (expected.abs() > 1) & (outputs * expected.sign() > 1)
        optimizer.zero_grad()
        functional.smooth_l1_loss(outputs, outputs.detach().where(is_saturated, expected), beta=HUBER_BETA).backward()
        optimizer.step()
    optimizer.zero_grad()
    return planted
