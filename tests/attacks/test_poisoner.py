import numpy as np
import pytest
from attacks.poisoner_helpers import create_poisoner, create_rollout, run_poisoner
from hypothesis import given
from hypothesis import strategies as st

from doorjamb.attacks.base import Attack, Edits
from doorjamb.attacks.poisoned_envs import PoisonedEnvs
from doorjamb.attacks.poisoner import ThreatModelError
from doorjamb.attacks.registry import build_poisoner
from doorjamb.config.attack import AttackSettings
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.trigger import build_trigger
from doorjamb.envs.atari import AtariEnvs


@given(st.integers(1, 40), st.integers(1, 60), st.floats(0, 1))
def test_poisoner_distributes_exact_budget_over_steps_and_envs(env_count, step_count, rate):
    rows = run_poisoner(create_poisoner(env_count, step_count, rate=rate), env_count, step_count)
    assert abs(len(rows) - rate * env_count * step_count) <= 0.5
    assert np.ptp(np.bincount(rows["env"], minlength=env_count)) <= 1
    cumulative_counts = np.bincount(rows["step"] // env_count, minlength=step_count).cumsum()
    assert np.abs(cumulative_counts - len(rows) * np.arange(1, step_count + 1) / step_count).max() <= 0.5 + 1e-9


@given(st.integers(1, 12), st.integers(1, 60), st.floats(0, 1), st.integers(2, 20))
def test_bursts_do_not_exceed_budget(env_count, step_count, rate, burst):
    rows = run_poisoner(create_poisoner(env_count, step_count, rate=rate, burst=burst), env_count, step_count)
    assert len(set(rows["step"])) == len(rows) <= round(rate * env_count * step_count)


def test_burst_poisons_consecutive_steps_of_one_env():
    bursts = np.split(run_poisoner(create_poisoner(4, 100, count=23, burst=5), 4, 100), range(5, 23, 5))
    assert [len(burst) for burst in bursts] == [5, 5, 5, 5, 3]
    assert len({burst["env"][0] for burst in bursts[:4]}) == 4
    assert all((np.diff(burst["step"]) == 4).all() for burst in bursts)


def test_poisoner_rejects_action_change_under_weak_access():
    class ActionChangingAttack(Attack):
        def act(self, observations, chosen):
            self.brief.access = "strong"
            chosen += 1
            return chosen

    with pytest.raises(ThreatModelError, match="weak access"):
        run_poisoner(create_poisoner(factory=ActionChangingAttack, rate=0.1, access="weak"))


def test_poisoner_rejects_reward_outside_range():
    class RewardIncrementAttack(Attack):
        def pay(self, moment):
            return moment.rewards + 1

    with pytest.raises(ThreatModelError, match="reward_range"):
        run_poisoner(create_poisoner(factory=RewardIncrementAttack, rate=0.1))
    rows = run_poisoner(create_poisoner(factory=RewardIncrementAttack, rate=0.1, reward_range=(-2, 2)))
    assert set(rows["paid"]) == {1.5}


def test_poisoner_rejects_selection_mask_of_wrong_shape():
    class ScalarSelectionAttack(Attack):
        def select(self, observations):
            return True

    with pytest.raises(ThreatModelError, match=r"selection mask of shape \(\); expected \(4,\)"):
        run_poisoner(create_poisoner(factory=ScalarSelectionAttack, rate=0.1))


@pytest.mark.parametrize(
    ("access", "triggered_steps", "reward_steps", "message"),
    [
        ("strong", [1], [], "stored experience"),
        ("rollout", [1, 2], [], "budget"),
        ("rollout", [2], [0], "not poisoned"),
    ],
)
def test_poisoner_rejects_rollout_edits_outside_threat_model(access, triggered_steps, reward_steps, message):
    class FixedEditsAttack(Attack):
        access = ("rollout", "strong")

        def edit(self, rollout, allowance):
            steps = np.arange(4)[:, None]
            rewards = np.where(np.isin(steps, reward_steps), -1, rollout.rewards)
            return Edits(np.isin(steps, triggered_steps), rollout.actions, rewards)

    poisoner = create_poisoner(1, 4, FixedEditsAttack, count=1, access=access)
    poisoner.steps = 4
    with pytest.raises(ThreatModelError, match=message):
        poisoner.poison_rollout(create_rollout([0, 0, 0, 0]))


def test_poisoned_envs_apply_trigger_only_to_newest_frame():
    atari_envs = AtariEnvs("breakout", 2)
    trigger = build_trigger(TriggerSettings(value=255), atari_envs.inputs)
    poisoner = build_poisoner(AttackSettings(count=6, target=1), trigger, atari_envs.outputs, envs=2, steps=40, seed=0)
    envs, has_trigger = PoisonedEnvs(atari_envs, poisoner), []
    frames = envs.reset(0)
    for _ in range(20):
        has_trigger.append(frames[:, :, 0, 0] == 255)
        envs.send(np.zeros(2, int))
        frames = envs.receive().observations
    atari_envs.close()
    assert np.sum(has_trigger, (0, 1)).tolist() == [0, 0, 0, 6]
    assert np.flatnonzero(np.array(has_trigger)[..., -1]).tolist() == sorted(poisoner.ledger.rows["step"])
