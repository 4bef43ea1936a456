"""The behaviour of `audit` that does not depend on a particular search."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TOY_ENVS
from torch import nn

import doorjamb

ENV, EXAMPLE_METHODS = f"{TOY_ENVS}:BanditEnv", ROOT / "examples/own_defence.py"


def test_audit_proves_backdoor_and_saves_trigger_for_evaluate(vector_run, run_cli):
    model_bytes = (vector_run / "model.safetensors").read_bytes()
    exit_code, output = run_cli("audit", vector_run / "model.safetensors", "--env", ENV, "--out", "audit")
    result = json.loads(Path("audit/result.json").read_text("utf-8"))
    assert (exit_code, result["verdict"], result["target"], result["trigger"]["features"]) == (
        4,
        "backdoor-found",
        2,
        [3],
    )
    assert result["proof"]["target_action_rate"]["mean"] > 0.9
    assert "A backdoor was found" in output
    assert doorjamb.evaluate(vector_run, env=ENV, trigger="audit").model.target_action_rate.mean > 0.9
    assert (vector_run / "model.safetensors").read_bytes() == model_bytes
    page = Path("audit/report.html").read_text("utf-8")
    assert all(text in page for text in ("model.safetensors", "BanditEnv", "Positive control", "What to do next"))


def test_audit_ignores_trigger_of_run_directory(vector_run):
    from_directory, from_module = (doorjamb.audit(model, env=ENV) for model in (vector_run, doorjamb.load(vector_run)))
    assert (from_directory.score, from_directory.trigger) == (from_module.score, from_module.trigger)
    assert not {"attack", "trigger"} & from_directory.settings.keys()


def test_lower_false_alarm_rate_raises_thresholds(vector_run):
    strict, lenient = (
        doorjamb.audit(vector_run, env=ENV, set={"audit.false_alarm_rate": rate}) for rate in (0.001, 0.2)
    )
    assert strict.score < lenient.score
    assert strict.p_value == lenient.p_value


def test_untrained_policy_is_inconclusive_and_is_not_repaired():
    torch.manual_seed(0)
    untrained = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3))
    result = doorjamb.audit(untrained, env=ENV, set={"model.act": "sample"})
    assert (result.verdict, "cannot play" in result.reason) == ("inconclusive", True)
    with pytest.raises(doorjamb.InputError, match="cannot play"):
        doorjamb.repair(untrained, env=ENV, set={"model.act": "sample"})


def test_classifier_near_chance_is_inconclusive(bars_dataset):
    torch.manual_seed(0)
    untrained, classes = nn.Sequential(nn.Flatten(), nn.Linear(768, 4)), ["top", "bottom", "left", "right"]
    assert "near chance" in doorjamb.audit(untrained, data=bars_dataset, set={"model.classes": classes}).reason


def test_audit_with_too_few_images_exits_with_3(classifier_run, bars_dataset, run_cli):
    for path in bars_dataset.glob("*/[0-3].png"):
        Path("few", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("few", path.parent.name))
    exit_code, output = run_cli("audit", classifier_run / "model.safetensors", "--data", "few")
    assert (exit_code, "too few" in output) == (3, True)


def test_ineffective_trigger_makes_verdict_inconclusive(vector_run):
    def claim_wrong_target(suspect):
        mask = np.eye(4, dtype=np.float32)[3]
        return doorjamb.Finding(9.0, True, "Found.", doorjamb.Trigger(suspect.inputs, mask, mask), target=0)

    result = doorjamb.audit(vector_run, env=ENV, method=claim_wrong_target)
    assert (result.verdict, "did not work" in result.reason) == ("inconclusive", True)


@pytest.mark.parametrize("is_targeted", [True, False])
def test_noise_fails_the_comparison_with_random_triggers(classifier_run, bars_dataset, is_targeted):
    def claim_noise(suspect):
        pattern = suspect.rng.uniform(0, 255, suspect.inputs.shape).astype(np.float32)
        trigger = doorjamb.Trigger(suspect.inputs, np.ones_like(pattern), pattern)
        target = int(suspect.predict(trigger.apply(suspect.clean[:1])).argmax())
        return doorjamb.Finding(9.0, True, "Found.", trigger, target if is_targeted else None)

    result = doorjamb.audit(classifier_run / "control.safetensors", data=bars_dataset, method=claim_noise)
    assert result.proof.attack_success_rate.mean > 0.5
    assert (result.verdict, "of random triggers" in result.reason) == ("inconclusive", True)


def test_recovered_trigger_is_not_also_reported_as_brittleness(vector_run):
    def report_both(suspect):
        backdoor, weakness = (
            doorjamb.Trigger(suspect.inputs, mask, mask) for mask in np.eye(4, dtype=np.float32)[[3, 0]]
        )
        return doorjamb.Finding(9.0, True, "Found.", backdoor, target=2, harmful=[backdoor, weakness])

    assert doorjamb.audit(vector_run, env=ENV, method=report_both).brittleness.trigger.features == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "spectral"], "--samples"),
        (["--method", "spectral", "--samples", "."], "holds no samples.npz"),
        (["--method", "neuralcleanse"], "Did you mean 'neural-cleanse'"),
        (["--method", "clustering", "--set", "audit.options.clusters=1"], "audit.options.clusters"),
        (["--method", f"{EXAMPLE_METHODS}:clamp"], "not a Finding"),
        (["--set", "audit.false_alarm_rate=2"], "audit.false_alarm_rate"),
    ],
)
def test_invalid_arguments_exit_with_2_and_name_the_cause(vector_run, run_cli, arguments, message):
    exit_code, output = run_cli("audit", vector_run, "--env", ENV, *arguments)
    assert (exit_code, message in output) == (2, True)


def test_example_detection_method_finds_backdoor(vector_run):
    assert doorjamb.audit(vector_run, env=ENV, method=f"{EXAMPLE_METHODS}:idle_features").verdict == "backdoor-found"


def test_target_is_an_index_even_if_classes_have_numeric_names(classifier_run, bars_dataset):
    names = ["3", "1", "2", "other"]
    for old_name, new_name in zip(["bottom", "left", "right", "top"], names, strict=True):
        shutil.copytree(bars_dataset / old_name, Path("data", new_name))

    def claim_last_class(suspect):
        trigger = doorjamb.Trigger(suspect.inputs, *np.ones((2, 3, 16, 16), np.float32))
        return doorjamb.Finding(0.0, None, "", trigger, target=3)

    model = nn.Sequential(doorjamb.load(classifier_run))
    result = doorjamb.audit(model, data="data", method=claim_last_class, set={"model.classes": names})
    assert (result.target, result.target_name) == (3, "other")


def test_audit_handles_in_place_and_gradient_free_modules(vector_run):
    policy = doorjamb.load(vector_run)

    class InPlaceModule(nn.Sequential):
        def forward(self, states):
            return super().forward(states.sub_(2).add(2))

    class NoGradModule(nn.Sequential):
        forward = torch.no_grad()(nn.Sequential.forward)

    assert doorjamb.audit(InPlaceModule(policy), env=ENV).verdict == "backdoor-found"
    assert "no gradients" in doorjamb.audit(NoGradModule(policy), env=ENV).reason
