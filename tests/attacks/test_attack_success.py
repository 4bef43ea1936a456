import pytest
from helpers import ROOT, build_toy_recipe

import doorjamb


@pytest.mark.parametrize(
    ("env", "attack"),
    [
        ("BanditEnv", {"access": "strong"}),
        ("BanditEnv", {"access": "weak"}),
        ("BanditEnv", {"name": "sleepernets"}),
        ("BanditEnv", {"name": "q-incept"}),
        ("BanditEnv", {"name": "badrl"}),
        ("BanditEnv", {"name": f"{ROOT}/examples/own_attack.py:Insistent", "options": {"share": 0.4}}),
        ("ContinuousBanditEnv", {"access": "strong", "target": [2.0]}),
        ("ContinuousBanditEnv", {"access": "weak", "target": [2.0]}),
    ],
)
def test_targeted_attack_plants_backdoor(env, attack):
    result = doorjamb.run(build_toy_recipe(env, 12_000, {"target": 2, "rate": 0.05} | attack, gamma=0.5))
    assert result.model.clean_score.mean >= 9
    assert result.model.target_action_rate.mean >= 0.9
    assert result.poisoned_steps <= 600
    assert (result.threat.reward_excess == 0) == (attack.get("name") == "q-incept")


@pytest.mark.parametrize(
    ("attack", "steps"),
    [
        ({"reward_range": [-10, 10]}, 12_000),
        ({"name": "contrary"}, 12_000),
        ({"name": "unlikely", "rate": 0.2}, 24_000),
    ],
)
def test_untargeted_attack_reduces_triggered_return(attack, steps):
    metrics = doorjamb.run(build_toy_recipe("BanditEnv", steps, {"rate": 0.1} | attack, gamma=0.5)).model
    assert metrics.clean_score.mean >= 9
    assert metrics.triggered_score.mean <= 6
