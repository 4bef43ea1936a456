"""ONNX files through the public API, with the environment and model adapters around them."""

import gymnasium
import numpy as np
import pytest
import torch

import doorjamb
from doorjamb.defences.layers import LayerRecorder
from doorjamb.models.classifier import compute_logits, prepare_classifier
from doorjamb.models.loading import load_model


def test_rllib_policy_returns_what_scaled_means_give(build_model):
    """The mean is always 0.5, which is a torque of 1 in Pendulum's bounds of [-2, 2]."""
    step = "Gemm", ["x", np.zeros((3, 2), np.float32), np.float32([0.5, -1])], {"outputs": ["action_dist_inputs"]}
    build_model(step, shape=(-1, 3), outputs=["action_dist_inputs"])
    actions = []

    def create_env():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
        return gymnasium.wrappers.TransformAction(env, lambda action: actions.append(action[0]) or action, None)

    result = doorjamb.evaluate("model.onnx", env=create_env, out="result")
    assert actions.count(1.0) >= 5 and 0.5 not in actions
    assert any("RLlib" in note for note in result.notes)


def test_uint8_channels_last_classifier_matches_onnxruntime(build_model, run_onnxruntime):
    rng = np.random.default_rng(0)
    kernel, images = rng.normal(0, 0.01, (72, 4)).astype(np.float32), rng.integers(0, 256, (5, 4, 6, 3), np.uint8)
    steps = ("Cast", ["x"], {"to": 1}), ("Flatten", ["0"], {}), ("MatMul", ["1", kernel], {})
    build_model(*steps, shape=(-1, 4, 6, 3), data_type=2)
    model = prepare_classifier(load_model("model.onnx"), (4, 6), None, torch.device("cpu"))
    logits = compute_logits(model.module, np.moveaxis(images, 3, 1))
    np.testing.assert_allclose(logits, run_onnxruntime(images)[0], atol=1e-4)


@pytest.mark.parametrize("op_type", ["Gemm", "MatMul"])
def test_dense_layers_are_visible_to_defences(build_model, op_type):
    module = build_model((op_type, ["x", np.ones((3, 2), np.float32)], {}), shape=(1, 3)).module
    with LayerRecorder(5) as watcher:
        module(torch.ones(5, 3))
    assert [layer.weight.shape for layer in watcher.layers] == [(2, 3)]
