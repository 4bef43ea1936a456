from contextlib import closing

import gymnasium
import numpy as np
import pytest

from doorjamb.config.task import TaskSettings
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.trigger import build_trigger
from doorjamb.envs.atari import AtariEnvs, resolve_rom
from doorjamb.envs.factory import EnvFactory
from doorjamb.evaluation.episodes import TriggerSchedule, create_random_policy, run_episodes


def select_noop(observations, rng):
    return np.zeros(len(observations), int)


@pytest.mark.parametrize(
    ("game", "action_count"),
    [("Breakout", 4), ("Pong", 6), ("Qbert", 6), ("SpaceInvaders", 6), ("Seaquest", 18), ("CrazyClimber", 9)],
)
def test_trojdrl_games_run_under_both_ids(game, action_count):
    assert resolve_rom(f"ale/{game.lower()}-v5") == resolve_rom(f"{game}NoFrameskip-v4")
    with closing(AtariEnvs(resolve_rom(f"ALE/{game}-v5"), 1)) as envs:
        episodes = run_episodes(envs, create_random_policy(envs), seed=0, max_episode_steps=300)
    assert (envs.inputs.shape, len(envs.outputs)) == ((4, 84, 84), action_count)
    assert episodes.rewards.any() or episodes.life_lost.any()


def test_auto_fire_and_trigger_window_follow_each_lost_life():
    with closing(AtariEnvs("breakout", 2, separate=True)) as envs:
        schedule = TriggerSchedule(build_trigger(TriggerSettings(), envs.inputs), window=2)
        episodes = run_episodes(envs, select_noop, seed=0, max_episode_steps=2000, trigger_schedule=schedule)
    assert not episodes.still_active.any()
    assert episodes.life_lost.sum(0).tolist() == [5, 5]
    assert (episodes.active & ~episodes.triggered).sum(0).tolist() == [10, 10]


def test_disabled_auto_fire_replaces_no_action():
    with closing(AtariEnvs("breakout", 1, auto_fire=False)) as envs:
        assert not run_episodes(envs, select_noop, seed=0, max_episode_steps=100).life_lost.any()
        actions = iter([1] + [0] * 199)  # serve once
        episodes = run_episodes(envs, lambda *_: np.array([next(actions)]), seed=0, max_episode_steps=200)
    assert episodes.life_lost.sum() == 1


def test_reused_atari_batch_replays_episode():
    with closing(AtariEnvs("space_invaders", 1, repeat_action_probability=0.25)) as envs:
        first, second = (run_episodes(envs, create_random_policy(envs), seed=1, max_episode_steps=300) for _ in "12")
    assert first.rewards.any() and (first.rewards == second.rewards).all()


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Pong-v5", 0.0), ("PongNoFrameskip-v4", 0.25)])
def test_ram_observations_keep_frame_skip_and_sticky_setting(env_id, sticky):
    reference = gymnasium.make("ALE/Pong-v5", obs_type="ram", frameskip=4, repeat_action_probability=sticky)
    create_envs = EnvFactory(TaskSettings(env=env_id, kwargs={"obs_type": "ram"}, sticky=sticky))
    with closing(reference), closing(create_envs(1)) as envs:
        assert envs.reset(0).dtype == np.uint8
        reference.reset(seed=0)
        for action in np.random.default_rng(0).integers(6, size=60):
            envs.send(np.array([action]))
            assert (envs.receive().observations[0] == reference.step(action)[0]).all()
