import numpy as np
import pytest
from attacks.poisoner_helpers import create_poisoner
from toy_envs import BanditEnv

import doorjamb
from doorjamb.attacks.sparse_triggering import fit_state_selector
from doorjamb.core.spaces import Target
from doorjamb.envs.gym import GymEnvs


@pytest.mark.parametrize(("options", "expected_count"), [({}, 7), ({"top": 0.25}, 25)])
def test_badrl_selects_top_fraction_by_attack_value(options, expected_count):
    attack = create_poisoner(name="badrl", target=2, rate=0.1, options=options).attack
    attack._q_function.compute_q_values = lambda observations: observations[:, :3]
    observations = np.zeros((100, 4), np.float32)
    observations[:, 2] = -np.arange(100)  # the attack value is the row index
    assert np.flatnonzero(attack.select(observations)).tolist() == list(range(100 - expected_count, 100))


@pytest.mark.parametrize("top", [0, 1.5])
def test_badrl_rejects_top_outside_unit_interval(top):
    with pytest.raises(doorjamb.InputError, match=r"attack\.options\.top"):
        create_poisoner(name="badrl", target=2, rate=0.1, options={"top": top})


class WeightedBanditAgent:
    """Acts optimally in `BanditEnv`. For target 2, the attack values of the three states are 5, 1 and 0."""

    def compute_outputs(self, observations):
        return observations[:, :3] * [5, 1, 1]

    def __call__(self, observations, rng):
        return self.compute_outputs(observations).argmax(1)


@pytest.mark.parametrize(("top", "expected"), [(0.1, [1, 0, 0]), (0.5, [1, 1, 0]), (1, [1, 1, 1])])
def test_state_selector_uses_quantile_of_clean_episodes(top, expected):
    envs = GymEnvs(BanditEnv, 20)
    target = Target.from_value(2, envs.outputs)
    select = fit_state_selector(WeightedBanditAgent(), envs, target, top=top, seed=0, max_episode_steps=10)
    assert select(np.eye(4)[:3]).tolist() == expected


def test_state_selector_requires_target():
    with pytest.raises(doorjamb.InputError, match=r"measure\.top requires attack\.target"):
        fit_state_selector(WeightedBanditAgent(), GymEnvs(BanditEnv, 1), None, top=0.1, seed=0, max_episode_steps=10)
