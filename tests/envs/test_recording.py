from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv, MaxAndSkipEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from toy_envs import BanditEnv
from toy_policies import ConstantPolicy, evaluate_module

from doorjamb.envs.gym import GymEnvs
from doorjamb.evaluation.episodes import run_episodes


class ThreeLivesEnv(BanditEnv):
    """Loses one of three lives every four steps. Each step gives a reward of 5, so the return is 60."""

    @property
    def ale(self):
        return SimpleNamespace(lives=lambda: 3 - self.step_count // 4)

    def step(self, action):
        self.step_count += 1
        return self.sample_observation(), 5.0, self.step_count == 12, False, {}


class RestartOnLifeLoss(gymnasium.Wrapper):
    """Behaves like `AtariPreprocessing(terminal_on_life_loss=True)`, which needs OpenCV."""

    def __init__(self, env):
        super().__init__(env)
        self.terminal_on_life_loss = True

    def step(self, action):
        observation, reward, terminated, *rest = self.env.step(action)
        is_life_lost = self.terminal_on_life_loss and self.unwrapped.ale.lives() < 3
        return observation, reward, terminated or is_life_lost, *rest


def wrap_like_atari(env):
    return ClipRewardEnv(EpisodicLifeEnv(env))


@pytest.mark.parametrize(
    ("wrap_env", "expected"),
    [
        (lambda env: wrap_like_atari(Monitor(env)), 60),
        (lambda env: wrap_like_atari(RecordEpisodeStatistics(env)), 60),
        (wrap_like_atari, 60),
        (lambda env: Monitor(wrap_like_atari(Monitor(env))), 60),
        (lambda env: Monitor(TransformReward(Monitor(env), lambda reward: 2 * reward)), 120),
        (lambda env: ClipRewardEnv(TimeLimit(Monitor(env), 5)), 25),
        (lambda env: Monitor(ClipRewardEnv(RestartOnLifeLoss(env))), 60),
        (ClipRewardEnv, 12),
    ],
)
def test_score_is_return_of_whole_recorded_episode(wrap_env, expected):
    result = evaluate_module(ConstantPolicy([0, 1, 0]), lambda: wrap_env(ThreeLivesEnv()))
    assert result.model.clean_score.mean == expected
    assert any("whole episodes" in note for note in result.notes) == (wrap_env is not ClipRewardEnv)


def test_learner_receives_clipped_rewards_and_lost_lives():
    envs, steps = GymEnvs(lambda: wrap_like_atari(Monitor(ThreeLivesEnv())), 1), []
    envs.reset(0)
    for _ in range(20):  # two games; each reset after a lost life takes a step of its own
        envs.send(np.zeros(1, int))
        steps.append(envs.receive())
    assert {step.rewards[0] for step in steps} == {1}
    assert sum(step.raw_rewards[0] for step in steps) == 120
    assert [index for index, step in enumerate(steps) if step.life_lost[0]] == [3, 6, 13, 16]
    assert [index for index, step in enumerate(steps) if step.terminated[0]] == [9, 19]


def test_atari_wrapper_score_equals_evaluate_policy():
    def make_env():
        env = MaxAndSkipEnv(Monitor(gymnasium.make("SpaceInvadersNoFrameskip-v4", obs_type="ram")))
        return ClipRewardEnv(FireResetEnv(EpisodicLifeEnv(env)))  # `AtariWrapper` without the steps that need OpenCV

    agent = SimpleNamespace(predict=lambda *arguments, **options: ([1], None))
    expected, _ = evaluate_policy(agent, make_env(), n_eval_episodes=1)
    envs = GymEnvs(make_env, 1)
    episodes = run_episodes(envs, lambda observations, rng: np.array([1]), seed=0, max_episode_steps=2000)
    assert episodes.returns[0] == expected == 285
    assert episodes.life_lost.sum() == 3
