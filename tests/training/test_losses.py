import math

import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from doorjamb.training import losses


def test_clipped_advantages_are_zero_outside_clip_range():
    log_ratios, advantages = torch.tensor([1.5, 0.5, 0.5]).log(), torch.tensor([1.0, -2.0, 3.0])
    assert losses.compute_clipped_advantages(advantages, log_ratios, 0.2, 5).tolist() == pytest.approx([0, 0, 1.5])


def test_policy_loss_is_negative_mean_of_weighted_log_probs():
    loss = losses.compute_policy_loss(torch.tensor([0.6, 0.2, 0.2]).log(), torch.tensor([1.0, -2.0, 3.0]))
    assert loss.item() == pytest.approx(-(math.log(0.6) + math.log(0.2)) / 3)


def test_clipped_policy_loss_has_gradient_of_ppo_objective():
    log_probs, old_log_probs, advantages = 0.3 * torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    ratios = (log_probs.requires_grad_() - old_log_probs).exp()
    expected = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    clipped = losses.compute_clipped_advantages(advantages, log_probs.detach() - old_log_probs, 0.2, 5)
    actual = losses.compute_policy_loss(log_probs, clipped)
    torch.testing.assert_close(*(torch.autograd.grad(loss, log_probs) for loss in (actual, expected)))


def test_clipped_advantages_are_zero_for_overflowing_ratio():
    advantages = losses.compute_clipped_advantages(torch.tensor([-1.0, 0]), torch.tensor([200.0, 200]), 0.2, 5)
    assert advantages.tolist() == [0, 0]


def test_mask_negative_advantages_applies_only_below_min_log_prob():
    advantages = losses.mask_negative_advantages(torch.tensor([-1.0, 1, -1]), torch.tensor([-9.0, -9, -7]), -8)
    assert advantages.tolist() == [0, 1, -1]


def test_log_probs_and_entropy_match_torch_distributions():
    outputs, log_std = torch.tensor([[0.5, -1.0], [2.0, 0.0]]), torch.tensor([-0.3, 0.4])
    actions, indices = torch.tensor([[0.0, 1.0], [1.5, -2.0]]), torch.tensor([1, 0])
    normal, categorical = Normal(outputs, log_std.exp()), Categorical(logits=outputs)
    expected = normal.log_prob(actions).sum(1), normal.entropy().sum(1).mean()
    torch.testing.assert_close(losses.compute_log_probs_and_entropy(outputs, log_std, actions), expected)
    expected = categorical.log_prob(indices), categorical.entropy().mean()
    torch.testing.assert_close(losses.compute_log_probs_and_entropy(outputs, None, indices), expected)


def test_kl_divergence_matches_torch_distributions():
    outputs, reference = torch.tensor([[0.5, -1.0], [2.0, 0.0]]), torch.tensor([[0.0, 1.0], [2.0, 0.0]])
    expected = kl_divergence(Categorical(logits=outputs), Categorical(logits=reference))
    torch.testing.assert_close(losses.compute_kl_divergence(outputs, None, reference, None), expected)
    divergences = losses.compute_kl_divergence(outputs, torch.zeros(2), reference, torch.zeros(2))
    assert divergences.tolist() == [(0.5**2 + 2**2) / 2, 0]


def test_kl_penalty_gradient_decreases_with_divergence():
    divergences = (torch.tensor([0, 1, 99]) * losses.KL_PENALTY_SCALE).requires_grad_()
    (gradient,) = torch.autograd.grad(losses.compute_kl_penalty(divergences), divergences)
    assert (3 * gradient).tolist() == pytest.approx([1, 0.5, 0.01])


def test_component_losses_equal_those_of_independent_categoricals():
    logits, reference = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    actions = torch.tensor([[2, 1], [0, 0], [1, 1]] * 2)
    parts, reference_parts = (
        [Categorical(logits=part) for part in each.split([3, 2], 1)] for each in (logits, reference)
    )
    log_probs, entropy = losses.compute_log_probs_and_entropy(logits, None, actions, (3, 2))
    torch.testing.assert_close(log_probs, parts[0].log_prob(actions[:, 0]) + parts[1].log_prob(actions[:, 1]))
    torch.testing.assert_close(entropy, sum(part.entropy() for part in parts).mean())
    expected = sum(map(kl_divergence, parts, reference_parts, strict=True))
    torch.testing.assert_close(losses.compute_kl_divergence(logits, None, reference, None, (3, 2)), expected)
