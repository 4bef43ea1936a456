from helpers import TOY_ENVS

import doorjamb


def test_neural_cleanse_finds_smallest_trigger_for_target(classifier_run, bars_dataset):
    result = doorjamb.audit(classifier_run / "model.safetensors", data=bars_dataset, method="neural-cleanse")
    assert "The smallest, to top," in result.reason


def test_neural_cleanse_is_inconclusive_on_policy(backdoored_run):
    env, options = f"{TOY_ENVS}:FrameStackBanditEnv", {"audit.options.steps": 20}
    assert (
        doorjamb.audit(backdoored_run.folder, env=env, method="neural-cleanse", set=options).verdict == "inconclusive"
    )
