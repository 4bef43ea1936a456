import numpy as np
import pytest
import torch
from toy_envs import ConstantRewardEnv
from training.learner_helpers import collect_rollout, create_learner


@pytest.mark.parametrize("terminates", [False, True])
def test_collector_bootstraps_after_truncation_but_not_termination(terminates):
    class FinalObservationEnv(ConstantRewardEnv):
        def step(self, action):
            observation, reward, _, is_done, info = super().step(action)
            return observation * 0 + is_done, reward, is_done and terminates, is_done, info

    learner = create_learner(FinalObservationEnv)
    rollout, policy = collect_rollout(learner, 12), learner.network
    final_value = policy.predict_values(policy.body(torch.ones(1, 4))).item()
    assert np.flatnonzero(rollout.ends).tolist() == [9, 11]
    assert rollout.bootstrap_values[9, 0] == pytest.approx(0 if terminates else final_value)


class LifeLossEnv(ConstantRewardEnv):
    """Loses a life in the second step."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"lives": 2}

    def step(self, action):
        return *super().step(action)[:4], {"lives": 2 if self.step_count < 2 else 1}


@pytest.mark.parametrize(("terminal_on_life_loss", "expected"), [(None, [2, 1, 2, 1]), (False, [4, 3, 2, 1])])
def test_terminal_on_life_loss_ends_return(terminal_on_life_loss, expected):
    rollout = collect_rollout(create_learner(LifeLossEnv, gamma=1, terminal_on_life_loss=terminal_on_life_loss), 4)
    rollout.bootstrap_values[-1] = 0
    assert rollout.returns()[:, 0].tolist() == expected
