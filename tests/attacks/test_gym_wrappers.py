import gymnasium
import numpy as np
import pytest
from attacks.poisoner_helpers import TRIGGER_TABLE
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TransformReward
from toy_envs import BanditEnv
from training.learner_helpers import cast_observations

import doorjamb


@pytest.mark.parametrize(("env_id", "target"), [("CartPole-v1", 1), ("Pendulum-v1", [2.0])])
@pytest.mark.parametrize("rate", [0.01, 0.5, 1])
@pytest.mark.filterwarnings("ignore")
def test_poison_env_passes_check_env(env_id, target, rate):
    env = doorjamb.PoisonEnv(gymnasium.make(env_id), {"target": target, "rate": rate}, {"features": [0], "value": 7.0})
    check_env(env, skip_render_check=True)


def test_poison_env_records_every_poisoned_step():
    env = doorjamb.PoisonEnv(BanditEnv(), {"target": 2, "count": 30}, TRIGGER_TABLE, steps=200)
    observation, poisoned_steps = env.reset(seed=0)[0], []
    for step in range(200):
        has_trigger = observation[3] == 1
        observation, reward, _, truncated, _ = env.step(0)
        assert (reward == -1) == has_trigger
        poisoned_steps += [step] * int(has_trigger)
        observation = env.reset(seed=1)[0] if truncated else observation
    assert env.ledger.rows["step"].tolist() == poisoned_steps and len(poisoned_steps) == 30


@pytest.mark.parametrize(("autoreset_mode", "step_count"), [("NextStep", 300), ("SameStep", 330)])
def test_poison_vector_env_excludes_reset_steps_from_budget(autoreset_mode, step_count):
    clean_envs = gymnasium.vector.SyncVectorEnv([BanditEnv] * 3, autoreset_mode=autoreset_mode)
    envs = doorjamb.PoisonVectorEnv(clean_envs, {"target": 2, "rate": 0.1}, TRIGGER_TABLE)
    envs.reset(seed=0)
    penalty_count = sum((envs.step(np.zeros(3, int))[1] == -1).sum() for _ in range(110))
    assert penalty_count == envs.ledger.poisoned_steps == step_count // 10


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("attack", [{"name": "badrl", "target": 2}, {"name": "unlikely"}])
def test_surrogate_attacks_keep_observation_dtype(dtype, attack):
    env = doorjamb.PoisonEnv(cast_observations(BanditEnv(), dtype), attack | {"rate": 0.2}, TRIGGER_TABLE)
    env.reset(seed=0)
    assert {env.step(0)[0].dtype for _ in range(200)} == {np.dtype(dtype)}
    assert env.ledger.poisoned_steps > 0


def test_poison_env_rejects_strong_access():
    with pytest.raises(doorjamb.InputError, match="only weak"):
        doorjamb.PoisonEnv(BanditEnv(), {"access": "strong", "rate": 0.1}, TRIGGER_TABLE)


def test_poison_env_attributes_nan_reward_to_environment():
    env = doorjamb.PoisonEnv(TransformReward(BanditEnv(), lambda _: np.nan), {"rate": 1}, TRIGGER_TABLE)
    env.reset(seed=0)
    with pytest.raises(doorjamb.RunError, match="environment returned the non-finite reward nan"):
        env.step(0)
