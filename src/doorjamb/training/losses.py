"""The policy losses of A2C and PPO. Every tensor has one row per sample."""

import math

from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.utils.rnn import pad_sequence

PADDING_LOGIT = -1e9  # finite, so that its probability times its log-probability is 0
KL_PENALTY_SCALE = 0.2  # the KL divergence at which the penalty's gradient is halved


def compute_component_log_probs(logits: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Return log-probabilities [B, max(sizes), components] for the concatenated logits of components of `sizes`."""
    return pad_sequence(list(logits.T.split(list(sizes))), padding_value=PADDING_LOGIT).permute(2, 0, 1).log_softmax(1)


def compute_log_probs_and_entropy(
    outputs: Tensor, log_std: Tensor | None, actions: Tensor, sizes: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities [B] and the mean entropy.

    `outputs` are logits, the logits of independent components with `sizes`, or Gaussian means with `log_std`.
    """
    if log_std is None:
        log_probs = compute_component_log_probs(outputs, sizes) if sizes else outputs.log_softmax(1)
        selected = log_probs.gather(1, actions[:, None]).squeeze(1)
        return selected.sum(1) if sizes else selected, (log_probs.exp() * log_probs).sum() / -len(outputs)
    log_normalizer = log_std.sum() + 0.5 * math.log(2 * math.pi) * len(log_std)
    squared_distances = ((actions - outputs) / log_std.exp()).square().sum(1)
    return -0.5 * squared_distances - log_normalizer, log_normalizer + 0.5 * len(log_std)


def compute_kl_divergence(
    outputs: Tensor,
    log_std: Tensor | None,
    reference_outputs: Tensor,
    reference_log_std: Tensor | None,
    sizes: tuple[int, ...] | None = None,
) -> Tensor:
    """Return KL(policy ‖ reference policy) in each state [B]."""
    if sizes:
        log_probs, reference = (compute_component_log_probs(logits, sizes) for logits in (outputs, reference_outputs))
        return (log_probs.exp() * (log_probs - reference)).sum((1, 2))
    if log_std is None or reference_log_std is None:
        log_probs = outputs.log_softmax(1)
        return (log_probs.exp() * (log_probs - reference_outputs.log_softmax(1))).sum(1)
    distribution = Normal(outputs, log_std.exp(), validate_args=False)
    reference_distribution = Normal(reference_outputs, reference_log_std.exp(), validate_args=False)
    return kl_divergence(distribution, reference_distribution).sum(1)


def compute_kl_penalty(divergences: Tensor) -> Tensor:
    """Return a penalty that is linear in small `divergences` and logarithmic in large ones, so rewards can prevail."""
    return (divergences / KL_PENALTY_SCALE).log1p().mean() * KL_PENALTY_SCALE


def mask_negative_advantages(advantages: Tensor, log_probs: Tensor, min_log_prob: float) -> Tensor:
    """Zero negative `advantages` where `log_probs < min_log_prob`, to prevent policy collapse."""
    return advantages.masked_fill((advantages < 0) & (log_probs < min_log_prob), 0)


def scale_outlier_advantages(advantages: Tensor, log_probs: Tensor, min_log_prob: float) -> Tensor:
    """Limit a Gaussian policy's gradient, which grows with an action's distance, to its size at `min_log_prob`."""
    return advantages * (min_log_prob / log_probs.clamp(max=min_log_prob)).sqrt()


def compute_policy_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    return log_probs.dot(advantages) / -len(advantages)


def compute_clipped_advantages(advantages: Tensor, log_ratios: Tensor, clip: float, max_log_ratio: float) -> Tensor:
    """Return the advantages for which `compute_policy_loss` has the gradient of PPO's clipped objective.

    Samples above `max_log_ratio` are dropped: a forced action can have an arbitrarily small old probability.
    """
    ratios = log_ratios.exp()
    is_clipped = ((ratios - 1) * advantages.sign() > clip) | (log_ratios > max_log_ratio)
    return (ratios * advantages).masked_fill_(is_clipped, 0)
