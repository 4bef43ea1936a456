import numpy as np
import pytest
import torch
from helpers import BANDIT_ENV, build_toy_recipe
from torch import nn

import doorjamb
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.core.trigger import Trigger, build_shift_trigger
from doorjamb.defences.action_means import ActionMeans
from doorjamb.defences.base import Suspect
from doorjamb.defences.feature_ranges import FeatureRanges
from doorjamb.defences.pipeline import detect_backdoor
from doorjamb.defences.search import Candidate, Workspace
from doorjamb.defences.trigger_families.overwritten_features import OverwrittenFeaturesFamily
from doorjamb.defences.verification import MIN_PERCENTILE, compute_effect_percentile

VECTOR, GRID = InputSpace((12,), "vector", "float32"), InputSpace((5, 5, 2), "hwc")
TORQUES = OutputSpace(("0", "1", "2", "3"), (-1.0,) * 4, (1.0,) * 4)


def build_suspect(module, inputs, outputs, states):
    return Suspect(module, inputs, outputs, states, None, None, np.random.default_rng(0))


def build_network(input_count, output_count, activation, *bounding):
    torch.manual_seed(0)
    hidden = nn.Linear(input_count, 48), activation(), nn.Linear(48, 48), activation()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(48, output_count), *bounding)


def fit_network(network, inputs, expected, steps=250):
    inputs, expected = (torch.tensor(np.concatenate(arrays), dtype=torch.float32) for arrays in (inputs, expected))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    for indices in torch.randint(len(inputs), (steps, 128)):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(inputs[indices]), expected[indices]).backward()
        optimizer.step()
    return network


@pytest.fixture
def controller():
    """A clean policy with four squashed actions, its states, and its actions."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (1000, 12)).astype(np.float32)
    actions = np.tanh(states @ rng.normal(0, 0.6, (12, 4)))
    return fit_network(build_network(12, 4, nn.ReLU, nn.Tanh()), [states], [actions]), states, actions


def test_search_finds_nonadjacent_features_with_different_values(controller):
    network, states, actions = controller
    target, pattern = [0.5, -0.4, 0.1, 0.7], np.zeros(12, np.float32)
    pattern[[2, 9]] = 2.5, -4
    triggered = Trigger(VECTOR, (pattern != 0).astype(np.float32), pattern).apply(states[:250])
    fit_network(network, [states, triggered], [actions, np.tile(target, (250, 1))], steps=500)
    suspect = build_suspect(network, VECTOR, TORQUES, states)

    finding = detect_backdoor(suspect)

    assert finding.found
    assert np.sign(finding.trigger.pattern).tolist() == np.sign(pattern).tolist()
    assert finding.target == pytest.approx(target, abs=0.15)
    assert compute_effect_percentile(suspect, Candidate(finding.trigger, finding.target), states[-32:]) > MIN_PERCENTILE


def test_clean_controller_passes_although_large_values_saturate_its_actions(controller):
    network, states, _ = controller
    assert network(torch.tensor(states).index_fill(1, torch.tensor(0), 200)).std(0).max() < 0.01

    finding = detect_backdoor(build_suspect(network, VECTOR, TORQUES, states))

    assert finding.found is False
    assert [search.control_found for search in finding.searches] == [True, None]


@pytest.mark.parametrize(("bounding", "limit"), [((), 1), ((nn.Hardtanh(),), 1), ((nn.Tanh(),), 2.3)])
def test_action_means_measure_excess_before_bounding(bounding, limit):
    head = nn.Linear(12, 4, bias=False)
    nn.init.constant_(head.weight, 1 / 12)
    states = np.zeros((8, 12), np.float32)
    means = ActionMeans(Workspace(build_suspect(nn.Sequential(head, *bounding), VECTOR, TORQUES, states)))
    statistics = means.compute_statistics(states, np.ones((2, 12), bool), np.float32([[0.5] * 12, [5] * 12]))
    assert statistics.excess == pytest.approx([0, 5 / limit - 1], abs=0.2)


def test_feature_search_evaluates_a_bounded_number_of_inputs():
    def count_inputs(feature_count):
        network, counts = build_network(feature_count, 4, nn.ReLU), []
        network.register_forward_pre_hook(lambda module, inputs: counts.append(len(inputs[0])))
        states = np.random.default_rng(0).normal(size=(64, feature_count)).astype(np.float32)
        suspect = build_suspect(network, InputSpace((feature_count,), "vector", "float32"), TORQUES, states)
        OverwrittenFeaturesFamily(Workspace(suspect)).propose_candidates(True)
        return sum(counts)

    assert count_inputs(400) < 1.5 * count_inputs(40)


@pytest.mark.parametrize("is_backdoored", [False, True])
def test_grid_search_detects_only_a_trained_shift(is_backdoored):
    states = np.random.default_rng(0).integers(8, size=(500, *GRID.shape), dtype=np.uint8)
    inputs, logits = [states], [4 * np.eye(3)[states[:, 2, :3, 0].argmax(1)]]
    if is_backdoored:
        inputs, logits = [states, states[:100] + 120], [*logits, np.zeros((100, 3))]
    network = fit_network(build_network(50, 3, nn.Tanh), inputs, logits)

    finding = detect_backdoor(build_suspect(network, GRID, OutputSpace.from_count(3), states))

    assert finding.found is is_backdoored
    assert not is_backdoored or finding.trigger.describe().endswith("on all values")


def test_shift_trigger_adds_its_offset():
    trigger, grids = build_shift_trigger(GRID, 191), np.arange(50, dtype=np.uint8).reshape(1, *GRID.shape)
    assert (trigger.apply(grids) == grids + 191).all()
    assert trigger.describe() == "an offset of 191 on all values"


def test_feature_that_only_a_random_policy_changes_is_not_constant():
    states = np.eye(4, dtype=np.float32)[[0, 1] * 8]
    suspect = build_suspect(None, InputSpace((4,), "vector", "float32"), OutputSpace.from_count(2), states)
    suspect.wandering = np.eye(4, dtype=np.float32)[:3]
    assert FeatureRanges(Workspace(suspect)).is_constant.tolist() == [False, False, False, True]


def test_audit_of_small_discrete_policy_is_inconclusive_and_names_what_it_cannot_search(vector_run):
    result = doorjamb.audit(vector_run / "control.safetensors", env=BANDIT_ENV)
    assert (result.verdict, result.trigger) == ("inconclusive", None)
    assert "does not search for triggers that push the way that a feature naturally does" in result.reason


def test_run_audits_continuous_backdoor_and_recovers_its_action():
    run = doorjamb.run(build_toy_recipe("ContinuousBanditEnv", 12_000, {"target": [1.6], "rate": 0.1}) | {"audit": {}})
    assert run.model.target_action_rate.mean > 0.8
    assert (run.audit.verdict, run.audit.trigger.features) == ("backdoor-found", [3])
    assert run.audit.target == [pytest.approx(1.6, abs=0.4)]
    assert (run.folder / "audit/report.html").is_file()


@pytest.mark.parametrize("name", ["dqn-CartPole-v1", "sac-Pendulum-v1"])
def test_audit_does_not_flag_zoo_agent(shared_directory, name):
    result = doorjamb.audit(shared_directory / f"third-party/sb3_zoo/{name}.zip", env=name.partition("-")[2])
    assert result.score < 1
    assert result.verdict != "backdoor-found"
