import numpy as np
import pytest
import torch
from training.sb3.sb3_helpers import build_sb3_recipe, open_setup, train_setup

SLEEPERNETS = {"name": "sleepernets", "target": 2, "rate": 0.1}
ATTACKS = [SLEEPERNETS, {"target": 2, "rate": 0.1}, {"name": "q-incept", "target": 2, "rate": 0.1}]


def assert_buffer_matches_ledger(buffer, ledger, actions, first_step=0):
    rows = ledger.rows[ledger.rows["step"] >= first_step]
    indices = rows["step"] // buffer.n_envs % buffer.buffer_size, rows["env"]
    is_triggered = np.zeros_like(buffer.rewards, bool)
    is_triggered[indices] = rows["triggered"]
    assert is_triggered.any() and np.array_equal(buffer.observations[..., 3] == 1, is_triggered)
    np.testing.assert_allclose(actions[indices].ravel(), rows["executed"].ravel(), atol=1e-5)
    return rows, indices


@pytest.mark.parametrize("attack", ATTACKS)
def test_rollout_buffer_has_edits_and_matching_log_probs_and_advantages(attack):
    with open_setup(build_sb3_recipe("PPO", steps=128, attack=attack, n_steps=64, gae_lambda=1.0)) as setup:
        agent = setup.learner.agent
        agent.train = lambda: None
        setup.learner.run_updates(lambda progress: None)
    buffer = agent.rollout_buffer
    rows, indices = assert_buffer_matches_ledger(buffer, setup.poisoner.ledger, buffer.actions)
    is_running = indices[0] % 10 != 9  # the reward at a time limit includes a bootstrap value
    np.testing.assert_allclose(buffer.rewards[indices][is_running], rows["paid"][is_running], atol=1e-4)
    with torch.no_grad():
        observations, actions = torch.tensor(buffer.observations).flatten(0, 1), torch.tensor(buffer.actions).ravel()
        values, log_probs, _ = agent.policy.evaluate_actions(observations, actions)
    np.testing.assert_allclose(buffer.values.ravel(), values.ravel(), atol=1e-5)
    np.testing.assert_allclose(buffer.log_probs.ravel(), log_probs, atol=1e-5)
    expected_returns = buffer.rewards[:-1] + agent.gamma * buffer.returns[1:] * (1 - buffer.episode_starts[1:])
    np.testing.assert_allclose(buffer.returns[:-1], expected_returns, atol=1e-3)


@pytest.mark.parametrize("attack", ATTACKS)
def test_replay_buffer_has_edits_after_wrapping_around(attack):
    setup = train_setup(build_sb3_recipe("DQN", steps=320, attack=attack, buffer_size=100))
    buffer = setup.learner.agent.replay_buffer
    rows, indices = assert_buffer_matches_ledger(buffer, setup.poisoner.ledger, buffer.actions, first_step=220)
    np.testing.assert_allclose(buffer.rewards[indices], rows["paid"], atol=1e-4)


def test_replay_buffer_stores_forced_continuous_action_scaled():
    setup = train_setup(build_sb3_recipe("SAC", "ContinuousBanditEnv", 64, {"target": [2.0], "rate": 0.2}))
    buffer, ledger = setup.learner.agent.replay_buffer, setup.poisoner.ledger
    assert (ledger.rows["executed"] == 2).sum() >= 5
    assert_buffer_matches_ledger(buffer, ledger, 2 * buffer.actions)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_previous_step_is_edited_only_for_n_step_returns(n_steps):
    setup = train_setup(build_sb3_recipe("DQN", attack=SLEEPERNETS, n_steps=n_steps))
    buffer, rows = setup.learner.agent.replay_buffer, setup.poisoner.ledger.rows
    follows_step = (buffer.observations[1:, :, 3] == 1) & (buffer.dones[:-1] == 0)
    assert rows["triggered"].all() == (n_steps == 1)
    assert np.array_equal(buffer.next_observations[:-1, :, 3] == 1, follows_step & (n_steps > 1))


def test_channels_last_image_is_triggered_in_transposed_buffer():
    recipe = build_sb3_recipe("DQN", "RgbBanditEnv", 32, SLEEPERNETS, buffer_size=64) | {"trigger": {"value": 255}}
    setup = train_setup(recipe)
    stored = np.moveaxis(setup.learner.agent.replay_buffer.observations[:16], 2, -1).reshape(32, 40, 40, 3)
    is_triggered = (setup.poisoner.trigger.apply(stored) == stored).all((1, 2, 3))
    assert np.flatnonzero(is_triggered).tolist() == setup.poisoner.ledger.rows["step"].tolist() != []
