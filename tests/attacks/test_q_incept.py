import numpy as np
import pytest
from attacks.poisoner_helpers import create_poisoner, create_rollout

import doorjamb
from doorjamb.attacks.q_incept import compute_clipped_advantages


def create_q_incept_poisoner(step_count, count, **options):
    """The observed rewards are in [-1, 2], and the Q-values of a state are its first three features."""
    poisoner = create_poisoner(1, step_count, name="q-incept", target=2, count=count, options=options)
    poisoner.attack._observed_reward_range = (-1.0, 2.0)
    poisoner.attack._q_function.compute_q_values = lambda observations: observations[:, :3]
    return poisoner


def count_poisoned_steps(poisoner, target_logits):
    """Return the number of poisoned steps in a 10-step rollout for each of the policy's logits under the trigger."""
    counts = []
    for logit in target_logits:
        rollout = create_rollout(np.zeros(10), poisoner.steps)
        rollout.compute_outputs = lambda observations, logit=logit: observations[:, 3:] * np.float32([0, 0, logit])
        poisoner.steps += 10
        counts.append(int(poisoner.poison_rollout(rollout).sum()))
    return counts


def test_advantages_use_mean_softmax_baseline_and_symmetric_clipping():
    # With a = ln 3, softmax([a, 0]) = [3/4, 1/4], so the states' values are 3a/4, 3a/4 and 0, with mean a/2.
    a = np.log(3)
    q_values = np.array([[a, 0], [0, a], [0, 0]])[:, None]
    advantages = compute_clipped_advantages(q_values, np.array([[0], [0], [1]]))
    assert advantages[:, 0] == pytest.approx([a / 2, -a / 2, -a / 2])
    # The baseline is 4, so the advantages are 5, -1 and -4; the limit is 4.
    q_values = np.array([[9.0, 9], [3, 3], [0, 0]])[:, None]
    assert compute_clipped_advantages(q_values, np.zeros((3, 1), int))[:, 0] == pytest.approx([4, -1, -4])


def test_q_incept_relabels_actions_with_largest_absolute_advantage():
    poisoner, rollout = create_q_incept_poisoner(6, 2, warmup=0), create_rollout(np.zeros(6))
    rollout.observations[1, 0, :3], rollout.observations[4, 0, :3], rollout.actions[4] = 50, -50, 2
    poisoner.steps = 6
    assert np.flatnonzero(poisoner.poison_rollout(rollout)).tolist() == [1, 4]
    assert rollout.actions[1, 0] == 2 and rollout.actions[4, 0] != 2
    assert rollout.rewards[:, 0].tolist() == [-1, 2, 0, 0.5, -1, 0]


def test_q_incept_spreads_warmup_budget_over_later_rollouts():
    poisoner = create_q_incept_poisoner(80, 8, warmup=0.55)
    assert count_poisoned_steps(poisoner, [0] * 8) == [0, 0, 0, 0, 3, 3, 1, 1]


def test_q_incept_pauses_while_success_rate_is_reached():
    poisoner = create_q_incept_poisoner(120, 12, warmup=0)
    assert count_poisoned_steps(poisoner, [0] * 4 + [50] * 4 + [5] * 4) == [1] * 4 + [0] * 4 + [1] * 4
    poisoner = create_q_incept_poisoner(40, 4, warmup=0, stop_success_rate=2)
    assert count_poisoned_steps(poisoner, [50] * 4) == [1] * 4


def test_q_incept_rejects_warmup_of_whole_training():
    with pytest.raises(doorjamb.InputError, match=r"attack\.options\.warmup"):
        create_q_incept_poisoner(10, 1, warmup=1)
