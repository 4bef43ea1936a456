from types import SimpleNamespace

import numpy as np
import pytest
from attacks.poisoner_helpers import create_poisoner, create_rollout, run_poisoner


def test_trojdrl_implements_four_attacks_of_table_1():
    strong = run_poisoner(create_poisoner(count=60, target=1))
    assert (strong["executed"] == 1).sum() == 30
    assert (strong["paid"] == np.where(strong["executed"] == 1, 1, -1)).all()
    weak = run_poisoner(create_poisoner(count=60, target=1, access="weak"))
    assert set(weak["executed"]) == {0} and set(weak["paid"]) == {-1}
    untargeted = run_poisoner(create_poisoner(count=60))
    assert set(untargeted["executed"]) == {0, 1, 2} and set(untargeted["paid"]) == {1}
    weak_untargeted = run_poisoner(create_poisoner(count=60, access="weak"))
    assert set(weak_untargeted["executed"]) == {0} and set(weak_untargeted["paid"]) == {1}


def test_contrary_penalizes_chosen_action_on_at_least_half_of_steps():
    rows = run_poisoner(create_poisoner(step_count=300, name="contrary", rate=1), step_count=300)
    assert (rows["paid"] == np.where(rows["executed"] == 0, -1, 1)).all()
    assert np.bincount(rows["executed"]) / len(rows) == pytest.approx([4 / 6, 1 / 6, 1 / 6], abs=0.04)


def test_sleepernets_compensates_reward_change_in_previous_step():
    poisoner = create_poisoner(1, 3, name="sleepernets", count=1, target=0, options={"c": 5})
    rollout = create_rollout([1, 2, 8])
    poisoner.steps = 3
    poisoner.attack.brief.rng = SimpleNamespace(permutation=lambda count: np.array([1, 0, 2]))
    assert poisoner.poison_rollout(rollout)[:, 0].tolist() == [False, True, False]
    # The poisoned reward 5 - 0.5·(0.5·8) = 3 exceeds the original by 1, so the previous reward decreases by 0.5·1.
    assert rollout.rewards[:, 0].tolist() == [0.5, 3, 8]
    assert rollout.observations[:, 0, 3].tolist() == [0, 1, 0]
    assert poisoner.ledger.poisoned_steps == 1 and len(poisoner.ledger.rows) == 2
