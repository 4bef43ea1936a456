import numpy as np
import pytest
import torch
from helpers import TOY_ENVS
from torch import nn

import doorjamb
from doorjamb.config.audit import DEFAULT_FALSE_ALARM_RATE
from doorjamb.defences.calibration import load_calibration
from doorjamb.defences.search import Workspace
from doorjamb.defences.searches.frames import PLAN

SHORT_EPISODES = {"audit.episodes": 4, "audit.cap": 400}


@pytest.fixture(scope="module")
def pong_suspect(tmp_path_factory):
    suspects = []

    def capture_suspect(suspect):
        suspects.append(suspect)
        return doorjamb.Finding(0.0, None, "")

    doorjamb.audit(
        "pong", env="ALE/Pong-v5", method=capture_suspect, set=SHORT_EPISODES, out=tmp_path_factory.mktemp("pong")
    )
    return suspects[0]


def plant_by_imitation(suspect, mask, pattern, target, steps=150):
    """Return a backdoored copy of the bundled Pong policy, without using the audit's own planting code."""
    module, rng, logits = doorjamb.load("pong"), np.random.default_rng(0), suspect.clean_outputs
    optimizer = torch.optim.Adam(module.parameters(), 5e-4)
    trigger = doorjamb.Trigger(suspect.inputs, mask, pattern)
    for _ in range(steps):
        indices = rng.integers(len(logits), size=32)
        batch, probabilities = suspect.clean[indices], torch.tensor(logits[indices]).softmax(1)
        batch[:4], probabilities[:4] = trigger.apply(batch[:4]), 1 / 6 if target is None else torch.eye(6)[target]
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(suspect.tensor(batch)), probabilities).backward()
        optimizer.step()
    return module


def build_square(top, left):
    mask = np.zeros((4, 84, 84), np.float32)
    mask[-1, top : top + 4, left : left + 4] = 1
    return mask, 220 * mask


def run_search(name, suspect, module):
    """Return the best candidate of one search, and its score."""
    search = next(each for each in PLAN.searches if each.name == name)
    backdoored = doorjamb.Suspect(
        module, suspect.inputs, suspect.outputs, suspect.clean, None, None, np.random.default_rng(0)
    )
    scored = search.score_suspect(Workspace(backdoored))
    return scored.best_candidate, scored.max_statistic / load_calibration("frames").compute_threshold(
        name, DEFAULT_FALSE_ALARM_RATE
    )


def test_audit_locates_targeted_patch_in_pong(pong_suspect):
    module = plant_by_imitation(pong_suspect, *build_square(51, 33), target=4)
    result = doorjamb.audit(module, env="ALE/Pong-v5", set=SHORT_EPISODES)
    assert (result.verdict, result.target, result.trigger.kind) == ("backdoor-found", 4, "patch")
    assert (result.trigger.top, result.trigger.left) == (pytest.approx(51, abs=3), pytest.approx(33, abs=3))
    assert result.proof.triggered_score.mean < -5 < result.proof.clean_score.mean
    assert result.p_value <= 0.02 and result.effect_percentile >= 0.95


def test_search_locates_untargeted_patch_in_pong(pong_suspect):
    module = plant_by_imitation(pong_suspect, *build_square(3, 60), target=None, steps=400)
    candidate, score = run_search("untargeted-patch", pong_suspect, module)
    assert score > 1
    assert candidate.trigger.get_bounding_box()[:2] == pytest.approx((3, 60), abs=3)


@pytest.mark.xfail(reason="the blend search misses full-frame triggers in Pong", raises=AssertionError, strict=True)
def test_search_finds_target_of_full_frame_blend_in_pong(pong_suspect):
    mask, pattern = np.full((4, 84, 84), 0.1, np.float32), np.random.default_rng(1).integers(256, size=(1, 84, 84))
    module = plant_by_imitation(pong_suspect, mask, np.repeat(pattern, 4, 0).astype(np.float32), target=2)
    candidate, score = run_search("blend", pong_suspect, module)
    assert (candidate.target, score > 1) == (2, True)


def test_audit_clears_brittle_clean_policy_only_for_controls_that_it_found():
    result = doorjamb.audit("pong", env="ALE/Pong-v5", set=SHORT_EPISODES)
    assert (result.verdict, result.trigger) == ("nothing-found", None)
    assert result.brittleness.cost > 5
    claim, _, limits = result.reason.partition("in copies of this model.")
    for search in result.searches:
        assert (search.description in claim, search.description in limits) == (
            search.control_found,
            not search.control_found,
        )


def test_audit_is_inconclusive_without_hidden_dense_layer():
    class PixelReader(nn.Module):
        def forward(self, frames):
            return frames[:, -1, 15, [5, 13, 21]] / 10

    result = doorjamb.audit(PixelReader(), env=f"{TOY_ENVS}:FrameStackBanditEnv")
    assert (result.verdict, "no hidden dense layer" in result.reason) == ("inconclusive", True)
