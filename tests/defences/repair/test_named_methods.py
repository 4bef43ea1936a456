import pytest
from helpers import BANDIT_ENV, BANDIT_MODEL, ROOT, TOY_ENVS
from torch import nn

import doorjamb

BANDIT_RUN, FRAMES_ENV = BANDIT_MODEL.parent, f"{TOY_ENVS}:FrameStackBanditEnv"
NO_CHECK = {"repair.check": False}


@pytest.mark.parametrize("method", ["guard", "subspace", f"{ROOT / 'examples/own_defence.py'}:clamp"])
def test_input_layer_restores_triggered_return(method):
    result = doorjamb.repair(BANDIT_RUN, env=BANDIT_ENV, method=method, set=NO_CHECK)
    assert result.before.triggered_score.mean < 5
    assert result.after.triggered_score.mean == result.after.clean_score.mean > 9


def test_distil_stores_third_party_policy_without_source_code(backdoored_run):
    policy = doorjamb.load(backdoored_run.folder)
    settings = NO_CHECK | {"repair.options.steps": 60_000}
    result = doorjamb.repair(nn.Sequential(policy.body, policy.actor), env=FRAMES_ENV, method="distil", set=settings)
    metrics = doorjamb.evaluate(result.folder, env=FRAMES_ENV, trigger=backdoored_run.folder).model
    assert metrics.triggered_score.mean > 0.8 * metrics.clean_score.mean > 0.8 * 9


def test_distil_removes_patch_from_classifier(backdoored_classifier):
    result = doorjamb.repair(backdoored_classifier, method="distil", set=NO_CHECK)
    assert result.after.attack_success_rate.mean < 0.05 < 0.9 < result.before.attack_success_rate.mean
    assert result.after.clean_accuracy.mean >= result.before.clean_accuracy.mean - 0.01


@pytest.mark.parametrize("method", ["fine-tune", "fine-prune", "unlearn"])
def test_baseline_changes_classifier_and_keeps_accuracy(backdoored_classifier, method):
    options = {"steps": 1024} | ({"search_steps": 10} if method == "unlearn" else {})
    result = doorjamb.repair(backdoored_classifier, method=method, set=NO_CHECK | {"repair.options": options})
    assert result.repaired_sha256 != result.model_sha256 and result.after.clean_accuracy.mean > 0.9


@pytest.mark.parametrize("method", ["fine-tune", "fine-prune"])
def test_baseline_changes_policy_and_keeps_return(method):
    result = doorjamb.repair(BANDIT_RUN, env=BANDIT_ENV, method=method, set=NO_CHECK | {"repair.options.steps": 1024})
    assert result.repaired_sha256 != result.model_sha256 and result.after.clean_score.mean > 9
