import numpy as np
import pytest
from attacks.poisoner_helpers import create_poisoner, run_poisoner
from helpers import build_toy_recipe

import doorjamb
from doorjamb.attacks.base import Attack

REGION = {"feature": 0, "above": 0.5}


class RegionCheckingAttack(Attack):
    """Returns action 2 and reward 0.25, which no cover step gets, and accepts only rows inside `REGION`."""

    def act(self, observations, chosen):
        assert (observations[:, 0] > 0.5).all()
        return np.full_like(chosen, 2) if self.brief.access == "strong" else chosen

    def pay(self, moment):
        assert (moment.observations[:, 0] > 0.5).all()
        return np.full(len(moment.rewards), 0.25)


@pytest.mark.parametrize(("access", "expected_action"), [("strong", 2), ("weak", 0)])
def test_partial_attack_classifies_each_row_of_concurrent_bursts(access, expected_action):
    observations = np.random.default_rng(0).random((60, 8, 4), np.float32)
    poisoner = create_poisoner(8, 60, RegionCheckingAttack, rate=0.5, burst=6, where=REGION, access=access)
    rows = run_poisoner(poisoner, observations=observations)
    is_inside = observations.reshape(-1, 4)[rows["step"], 0] > 0.5
    assert set(rows["step"][is_inside] // 8) & set(rows["step"][~is_inside] // 8)  # some batches are mixed
    assert ((rows["paid"] == 0.25) == is_inside).all()
    assert set(rows["executed"][is_inside]) == {expected_action}
    assert set(rows["executed"][~is_inside]) == ({0, 1, 2} if access == "strong" else {0})


def test_partial_trojan_is_effective_only_in_region():
    attack = {"target": 2, "rate": 0.1, "where": REGION}
    metrics = doorjamb.run(build_toy_recipe("BanditEnv", 12_000, attack, gamma=0.5)).model
    assert metrics.target_action_rate.mean >= 0.9
    assert metrics.leakage.mean == 0
