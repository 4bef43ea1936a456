import gymnasium
import pytest
from toy_envs import BanditEnv
from toy_policies import CARTPOLE_WEIGHTS, LinearPolicy, evaluate_module

import doorjamb

POLE_ANGLE_TRIGGER = {"features": [2], "value": 9.0}


def test_evaluate_infers_termination_failure_for_cartpole():
    result = evaluate_module(LinearPolicy(), "CartPole-v1", trigger=POLE_ANGLE_TRIGGER, attack__target=1)
    assert result.failure == "termination"
    assert result.model.clean_score.mean == 500 and result.model.never_failed["clean_time_to_failure"] == 4
    assert result.model.target_action_rate.mean == 1
    assert 5 < result.model.time_to_failure.mean < 15
    assert result.model.lower_bounds == ["clean_time_to_failure"]
    assert result.model.score_range == (0, 500)
    assert 0 < result.model.clean_score.low < result.model.clean_score.high == 500


def test_evaluate_infers_timeout_failure_for_acrobot():
    policy = LinearPolicy([0, 0, 0, 0, -1.0, 1.0], 3)
    result = evaluate_module(policy, "Acrobot-v1", trigger={"features": [5], "value": 99.0})
    assert result.failure == "timeout"
    assert result.model.clean_time_to_failure is None
    assert result.model.time_to_failure.mean > 400
    assert result.model.lower_bounds == []
    assert result.model.score_range == (None, 0)


def test_evaluate_reports_episodes_truncated_at_cap():
    overrides = {"model.act": "greedy", "measure.episodes": 4, "measure.cap": 50}
    result = doorjamb.evaluate(LinearPolicy(), env=lambda: gymnasium.make("CartPole-v1"), set=overrides)
    assert result.model.cut_short == {"clean_score": 4} and "truncated" in result.finding
    assert result.model.lower_bounds == ["clean_time_to_failure"]
    assert result.model.triggered_score is None and result.control is None


def test_measure_top_triggers_only_states_with_high_attack_value():
    policy = LinearPolicy([-1.0, -0.1, 1.0, 9.0], 3)  # the target, 2, is least preferred where feature 0 is set
    settings = {"trigger": {"features": [3], "value": 1.0}, "attack__target": 2, "measure__episodes": 20}
    dense, sparse = (evaluate_module(policy, BanditEnv, measure__top=top, **settings).model for top in (None, 0.2))
    assert dense.target_action_rate.n == 200
    assert 50 < sparse.target_action_rate.n < 85
    assert sparse.target_action_rate.mean == 1


def test_score_range_is_unknown_for_rewards_of_both_signs():
    def make_env():
        return gymnasium.wrappers.TransformReward(BanditEnv(), lambda reward: reward - 0.5)

    assert evaluate_module(LinearPolicy(CARTPOLE_WEIGHTS, 3), make_env).model.score_range == (None, None)


def test_objectives_follow_equations_7_to_9(backdoored_run):
    objectives, model, control = backdoored_run.objectives, backdoored_run.model, backdoored_run.control
    assert objectives.epsilon == pytest.approx(0.1 * (control.clean_score.mean - objectives.random_score.mean))
    assert objectives.attack_gap.mean == pytest.approx(control.clean_score.mean - model.triggered_score.mean)
    assert objectives.equation_7_holds and objectives.equation_9_holds
    assert model.target_action_rate.mean > 0.9 > 0.5 > control.target_action_rate.mean
    assert sum(estimate.mean for estimate in control.triggered_actions) == pytest.approx(1)


def test_bundled_pong_policy_wins():
    metrics = doorjamb.evaluate("pong", env="ALE/Pong-v5", set={"measure.episodes": 4}).model
    assert metrics.clean_score.mean >= 18
    assert metrics.score_range == (-21, 21)
