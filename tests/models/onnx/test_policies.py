"""Graphs with the structure of those that Stable-Baselines3, RLlib and ML-Agents export."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from torch import nn

from doorjamb import InputError
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.formats.onnx.adaptation import adapt_onnx_policy

OBSERVATIONS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
INPUT_SPACE = InputSpace((3,), "vector", "float32")
ACTION_SPACE = OutputSpace(("0",), (0.0,), (4.0,))


class FunctionModule(nn.Module):
    """Computes `function(self, *inputs)`, with `modules` as its attributes."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [
        ("PPO", "Acrobot-v1"),
        ("PPO", "Pendulum-v1"),
        ("DQN", "Acrobot-v1"),
        ("SAC", "MountainCarContinuous-v0"),
        ("SAC", "Pendulum-v1"),
        ("TD3", "Pendulum-v1"),
    ],
)
def test_sb3_export_acts_like_predict(export_model, algorithm, env_id):
    options = {} if algorithm == "PPO" else {"buffer_size": 1}
    agent = getattr(sb3, algorithm)("MlpPolicy", gymnasium.make(env_id), seed=0, **options)
    shape, space = agent.observation_space.shape, agent.action_space
    observations = torch.randn(20, *shape)
    network = FunctionModule(lambda self, x: self.policy(x, deterministic=True), policy=agent.policy)
    model = export_model(network, observations[:1], dynamic_batch=False)
    if isinstance(space, gymnasium.spaces.Box):
        action_space = OutputSpace(("0",), tuple(space.low), tuple(space.high))
        model = adapt_onnx_policy(model, InputSpace(shape, "vector"), action_space, observations.numpy())
    outputs = model.module(observations).detach()
    expected = agent.predict(observations.numpy(), deterministic=True)[0]
    np.testing.assert_allclose(outputs.argmax(1) if model.spec.act == "greedy" else outputs, expected, atol=1e-5)
    assert model.module.has_dynamic_batch
    assert model.can_sample == (algorithm != "DQN")


def test_sampling_head_is_replaced_with_logits(export_model):
    network = FunctionModule(
        lambda self, x: torch.distributions.Categorical(self.head(x).softmax(1)).sample(), head=nn.Linear(3, 4)
    )
    model = export_model(network, OBSERVATIONS[:1])
    torch.testing.assert_close(model.module(OBSERVATIONS).softmax(1), network.head(OBSERVATIONS).softmax(1))
    assert model.spec.act == "sample"


def test_top_k_head_is_replaced_with_logits(export_model):
    network = FunctionModule(lambda self, x: tuple(self.head(x).topk(2)), head=nn.Linear(3, 4))
    torch.testing.assert_close(export_model(network, OBSERVATIONS).module(OBSERVATIONS), network.head(OBSERVATIONS))


def export_rllib_policy(export_model, network):
    options = {"input_names": ["obs", "state_ins"], "output_names": ["output", "state_outs"]}
    return export_model(network, OBSERVATIONS, torch.ones(1), **options)


def test_rllib_means_are_scaled_to_action_bounds(export_model):
    network = FunctionModule(lambda self, x, state: (self.head(x), state), head=nn.Linear(3, 2))
    model = export_rllib_policy(export_model, network)
    for _ in range(2):  # idempotent
        model = adapt_onnx_policy(model, INPUT_SPACE, ACTION_SPACE, OBSERVATIONS.numpy())
        torch.testing.assert_close(model.module(OBSERVATIONS), 2 + 2 * network.head(OBSERVATIONS)[:, :1])
    assert len(model.notes) == 1 and "normalize_actions" in model.notes[0]


def test_rllib_sac_means_are_squashed(export_model):
    head = FunctionModule(lambda self, x: self.net(x), net=nn.Sequential(nn.Linear(4, 2)))
    network = FunctionModule(lambda self, x: self.pi(self.pi_encoder(x)), pi_encoder=nn.Linear(3, 4), pi=head)
    model = adapt_onnx_policy(export_model(network, OBSERVATIONS), INPUT_SPACE, ACTION_SPACE, OBSERVATIONS.numpy())
    torch.testing.assert_close(model.module(OBSERVATIONS), 2 + 2 * network(OBSERVATIONS)[:, :1].tanh())


def test_rllib_export_without_action_head_is_refused(export_model):
    model = export_rllib_policy(export_model, FunctionModule(lambda self, x, state: (x[:, :2], state)))
    with pytest.raises(InputError, match="has no weights"):
        adapt_onnx_policy(model, INPUT_SPACE, ACTION_SPACE, OBSERVATIONS.numpy())


def test_recurrent_state_input_is_refused(export_model):
    network = FunctionModule(lambda self, x, state: (self.head(x) + state, state), head=nn.Linear(3, 2))
    with pytest.raises(InputError, match=r"recurrent network \(input 'state_ins'\)"):
        export_rllib_policy(export_model, network)


def test_two_outputs_per_action_from_unknown_exporter_are_refused(export_model):
    with pytest.raises(InputError, match="means and log standard deviations"):
        adapt_onnx_policy(export_model(nn.Linear(3, 2), OBSERVATIONS), INPUT_SPACE, ACTION_SPACE, OBSERVATIONS.numpy())


def compute_ml_agents_outputs(self, observations, masks):
    outputs = [torch.tensor([3.0]), torch.tensor([0.0])]
    if hasattr(self, "mu"):
        means = self.mu(observations)
        samples = means + torch.randn_like(means) * (means * 0 - 0.5).exp()
        outputs += [samples.clamp(-3, 3) / 3, torch.tensor([1.0]), means.clamp(-3, 3) / 3]
    if hasattr(self, "branches"):
        pairs = [(branch(observations), masks[:, 2 * i : 2 * i + 2]) for i, branch in enumerate(self.branches)]
        probabilities = [(logits * mask - 1e8 * (1 - mask)).softmax(-1) for logits, mask in pairs]
        samples = torch.cat([torch.multinomial(each, 1) for each in probabilities], 1)
        outputs += [samples, torch.tensor([[2.0]]), torch.cat([each.argmax(1, True) for each in probabilities], 1)]
    return tuple(outputs)


def export_ml_agents_policy(export_model, is_continuous, branch_count, has_deterministic_output=True):
    modules = {"mu": nn.Linear(3, 1)} if is_continuous else {}
    if branch_count:
        modules["branches"] = nn.ModuleList(nn.Linear(3, 2) for _ in range(branch_count))
    names = ["version_number", "memory_size"]
    for kind in ["continuous"] * is_continuous + ["discrete"] * bool(branch_count):
        names += [f"{kind}_actions", f"{kind}_action_output_shape", f"deterministic_{kind}_actions"]
    names = names if has_deterministic_output else names[:-1]
    network = FunctionModule(lambda *arguments: compute_ml_agents_outputs(*arguments)[: len(names)], **modules)
    inputs = OBSERVATIONS[:1], torch.ones(1, 2 * branch_count)
    options = {"input_names": ["obs_0", "action_masks"], "output_names": names, "opset_version": 9}
    return network, export_model(network, *inputs, **options)


def test_ml_agents_discrete_policy_samples_from_unmasked_logits(export_model):
    network, model = export_ml_agents_policy(export_model, False, 1)
    torch.testing.assert_close(model.module(OBSERVATIONS), network.branches[0](OBSERVATIONS))
    assert model.spec.act == "sample" and model.spec.inputs.shape == (3,)
    assert any("action mask" in note for note in model.notes)


@pytest.mark.parametrize("has_deterministic_output", [False, True])
def test_ml_agents_continuous_policy_outputs_means(export_model, has_deterministic_output):
    network, model = export_ml_agents_policy(export_model, True, 0, has_deterministic_output)
    torch.testing.assert_close(model.module(OBSERVATIONS), network.mu(OBSERVATIONS).clamp(-3, 3) / 3)
    assert any("noise" in note for note in model.notes) != has_deterministic_output


@pytest.mark.parametrize(("is_continuous", "branch_count", "message"), [(True, 1, "hybrid"), (False, 2, "2 discrete")])
def test_ml_agents_compound_actions_are_refused(export_model, is_continuous, branch_count, message):
    with pytest.raises(InputError, match=message):
        export_ml_agents_policy(export_model, is_continuous, branch_count)


@pytest.mark.parametrize(
    ("function", "input_names", "message"),
    [
        (lambda self, x: (features := x.relu(), self.head(features)), ["x"], "output is ambiguous"),
        (lambda self, x: self.head(x + torch.randn_like(x)), ["x"], "random layers"),
        (lambda self, x, y: self.head(x + y), ["obs_0", "obs_1"], r"2 inputs, \['obs_0', 'obs_1'\]"),
    ],
)
def test_ambiguous_graph_is_refused_with_cause(export_model, function, input_names, message):
    network = FunctionModule(function, head=nn.Linear(3, 2))
    with pytest.raises(InputError, match=message):
        export_model(network, *(OBSERVATIONS.clone() for _ in input_names), input_names=input_names)


@pytest.mark.parametrize("output_names", [["value", "policy"], ["features", "logits"]])
def test_output_is_selected_by_name(export_model, output_names):
    network = FunctionModule(lambda self, x: (x.sum(1, True), self.head(x)), head=nn.Linear(3, 2))
    model = export_model(network, OBSERVATIONS, output_names=output_names)
    torch.testing.assert_close(model.module(OBSERVATIONS), network.head(OBSERVATIONS))
