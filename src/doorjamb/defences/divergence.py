"""The loss between a network's outputs and the outputs that it should give."""

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.defences.base import Suspect


def compute_divergence(suspect: Suspect, outputs: Tensor, expected: Tensor) -> Tensor:
    """Return each row's KL divergence, or for continuous actions its Huber loss in tenths of the action range."""
    if not suspect.outputs.continuous:
        log_probs, expected_log_probs = ((suspect.logit_scale * each).log_softmax(1) for each in (outputs, expected))
        return functional.kl_div(log_probs, expected_log_probs, reduction="none", log_target=True).sum(1)
    low, high = (torch.from_numpy(bound).to(outputs) for bound in suspect.outputs.bounds)
    # If the expected action is at a bound, any mean beyond that bound gives the same action.
    is_equivalent = ((expected >= high) & (outputs >= high)) | ((expected <= low) & (outputs <= low))
    errors = 10 * (outputs - expected.clamp(low, high)) / (high - low) * ~is_equivalent
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").mean(1)
