"""The actor-critic networks that the learners train."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.entries import OneHot, SelectColumns, SelectEntry
from doorjamb.utils.devices import disable_autocast

# The convolutions as (channels, kernel size, stride), and the width of the linear layer.
CNN_ARCHITECTURES = {
    "nips": ([(16, 8, 4), (32, 4, 2)], 256),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
}
MLP_WIDTH = 64


class RunningMeanStd(nn.Module):
    """The running mean and variance of a stream of batches, stored in the state dict."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, batch: Tensor) -> None:
        self.count += len(batch)
        weight = len(batch) / self.count
        variance, mean = torch.var_mean(batch.float(), 0, correction=0)
        delta = mean - self.mean
        self.variance.lerp_(variance, weight).add_(delta.square() * weight * (1 - weight))
        self.mean += delta * weight


class ObservationNormalizer(RunningMeanStd):
    """Normalises by the largest standard deviation so far, so that early states stay in range as a policy converges.

    The buffer `spread` is that standard deviation, and `gain` is its reciprocal, or 0 for a constant feature.
    """

    spread: Tensor
    gain: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.register_buffer("spread", torch.zeros(shape))
        self.register_buffer("gain", torch.ones(shape))
        self._is_enabled = True

    def disable(self) -> None:
        """Pass observations through unchanged. The state dict records this as `count == -1`."""
        self.count.fill_(-1)
        self._is_enabled = False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._is_enabled = bool(self.count >= 0)

    def update(self, batch: Tensor) -> None:
        if not self._is_enabled:
            return
        super().update(batch)
        self.spread.clamp_(min=self.variance.sqrt())
        self.gain.copy_(torch.where(self.spread > 1e-6, 1 / self.spread, 0))

    def forward(self, observations: Tensor) -> Tensor:
        observations = observations.float()
        if self._is_enabled:
            observations = ((observations - self.mean) * self.gain).clamp(-10, 10)
        return observations.flatten(1)


class EntryEncoder(ObservationNormalizer):
    """Encodes packed observations: categories as one-hot codes, frames by a CNN `net`, and other values normalised."""

    def __init__(self, inputs: InputSpace, net: str) -> None:
        frames = [entry for entry in inputs.entries if net != "mlp" and entry.space.has_frames]
        numeric = [entry for entry in inputs.entries if entry not in frames and not entry.categories]
        columns = np.array([entry.offset + index for entry in numeric for index in range(entry.size)], int)
        super().__init__(columns.shape)
        self.numeric, self.one_hot = SelectColumns(columns), OneHot(list(inputs.entries))
        self.frames = nn.ModuleList(nn.Sequential(SelectEntry(entry), _build_cnn(net, entry.space)) for entry in frames)
        self.feature_count = len(columns) + len(self.one_hot.values) + sum(CNN_ARCHITECTURES[net][1] for _ in frames)

    def update(self, batch: Tensor) -> None:
        if len(self.mean):
            super().update(self.numeric(batch))

    def forward(self, observations: Tensor) -> Tensor:
        features = [super().forward(self.numeric(observations)), self.one_hot(observations)]
        return torch.cat(features + [encoder(observations).float() for encoder in self.frames], 1)


class PixelConv(nn.Conv2d):
    """A first convolution that takes frames in the environment's layout and units.

    It subtracts the static background, which otherwise dominates the gradient and causes dead ReLUs (on Pong, 12 of
    16 filters).
    """

    background: Tensor

    def __init__(self, inputs: InputSpace, filters: int, kernel: int, stride: int) -> None:
        super().__init__(inputs.chw[0], filters, kernel, stride)
        self.inputs = inputs
        self.register_buffer("background", torch.zeros(1, *inputs.chw))

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.permute(0, 3, 1, 2) if self.inputs.layout == "hwc" else frames
        device = frames.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        frames = frames.to(dtype, memory_format=torch.channels_last, copy=True)
        frames -= self.background.to(dtype, memory_format=torch.channels_last)
        # Scaling the weights is far cheaper than scaling the frames.
        return nn.functional.conv2d(frames, self.weight / self.inputs.white, self.bias, self.stride)


class ActorCriticNetwork(nn.Module):
    """Maps observations to logits or action means. The critic reads the same features as the actor."""

    def __init__(self, body: nn.Module, actor: nn.Module, critic: nn.Module, outputs: OutputSpace) -> None:
        super().__init__()
        self.body, self.actor, self.critic = body, actor, critic
        self.returns = RunningMeanStd()
        self.log_std = None
        if outputs.continuous:
            self.log_std = nn.Parameter(torch.tensor(np.log(outputs.span / 2) - 0.5, dtype=torch.float32))

    def forward(self, observations: Tensor) -> Tensor:
        return self.actor(self.body(observations))

    @property
    def has_action_std(self) -> bool:
        return self.log_std is not None

    def sample_gaussian_actions(self, observations: Tensor, noise: Tensor) -> Tensor:
        assert self.log_std is not None
        return self(observations) + self.log_std.exp() * noise

    def forward_with_features(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(observations)
        with disable_autocast(features.device):  # bfloat16 is too coarse for the heads
            float_features = features.float()
            # A third-party actor takes the observations themselves, which must keep their precision.
            return self.actor(features if isinstance(self.body, nn.Identity) else float_features), float_features

    def predict_values(self, features: Tensor) -> Tensor:
        """Return the critic's estimates, in standard deviations from the mean return."""
        with disable_autocast(features.device):
            return self.critic(features).squeeze(1)

    def fit_background(self, observations: np.ndarray) -> None:
        """Set the background to the per-pixel median of `observations`. Call it before training."""
        frames = observations
        for layer in self.modules():
            if isinstance(layer, SelectEntry):  # it directly precedes the CNN of its entry
                frames = layer.entry.select_values(observations)
            elif isinstance(layer, PixelConv):
                layer.background[0] = torch.tensor(layer.inputs.to_channels_first(frames)).median(0).values

    @property
    def value_std(self) -> Tensor:
        return self.returns.variance.sqrt()

    @torch.no_grad()
    def rescale_values(self, returns: Tensor, bias: float) -> None:
        """Update the return statistics as PopArt does, and shift all value estimates by `bias`, their mean error.

        Gradient descent would fit an error common to all states as spurious differences between them.
        """
        old_mean, old_std = self.returns.mean + bias, self.value_std
        self.returns.update(returns)
        self.returns.variance.clamp_(min=1e-4)
        head = [layer for layer in self.critic.modules() if isinstance(layer, nn.Linear)][-1]
        head.weight *= old_std / self.value_std
        head.bias.mul_(old_std).add_(old_mean - self.returns.mean).div_(self.value_std)


class ActionRange(nn.Module):
    """Maps [-1, 1] to the bounds of a continuous action."""

    centre: Tensor
    reach: Tensor

    def __init__(self, outputs: OutputSpace) -> None:
        super().__init__()
        reach = torch.tensor(outputs.span / 2, dtype=torch.float32)
        self.register_buffer("reach", reach)
        self.register_buffer("centre", torch.tensor(outputs.low) + reach)

    def forward(self, means: Tensor) -> Tensor:
        return torch.addcmul(self.centre, means, self.reach)


def select_default_network(inputs: InputSpace) -> str:
    return "nips" if inputs.has_frames else "mlp"


def build_policy(net: str, inputs: InputSpace, outputs: OutputSpace) -> ActorCriticNetwork:
    """Build a CNN that the actor and the critic share, or a separate MLP for each, which may follow shared encoders."""
    output_layers = [ActionRange(outputs)] if outputs.continuous else []
    if net == "mlp" or (net in CNN_ARCHITECTURES and inputs.entries and inputs.has_frames):
        encoder = EntryEncoder(inputs, net) if inputs.entries else ObservationNormalizer(inputs.shape)
        feature_count = encoder.feature_count if isinstance(encoder, EntryEncoder) else math.prod(inputs.shape)
        activation = nn.Tanh if outputs.continuous else nn.ReLU
        actor = nn.Sequential(
            *_build_mlp_layers(feature_count, activation),
            _initialize_layer(nn.Linear(MLP_WIDTH, len(outputs)), 0.01),
            *output_layers,
        )
        critic = nn.Sequential(
            *_build_mlp_layers(feature_count, activation), _initialize_layer(nn.Linear(MLP_WIDTH, 1), 0.01)
        )
        return ActorCriticNetwork(encoder, actor, critic, outputs)
    if net not in CNN_ARCHITECTURES or not inputs.is_image:
        raise InputError(f"learner.net: {net} cannot be a policy for observations of shape {inputs.shape}; use mlp.")
    width = CNN_ARCHITECTURES[net][1]
    body = _build_cnn(net, inputs)
    actor = nn.Sequential(_initialize_layer(nn.Linear(width, len(outputs)), 0.01), *output_layers)
    return ActorCriticNetwork(body, actor, _initialize_layer(nn.Linear(width, 1), 1.0), outputs)


def attach_critic(actor: nn.Module, inputs: InputSpace, outputs: OutputSpace) -> ActorCriticNetwork:
    """Combine a third-party `actor` with a new critic, so that it can be fine-tuned."""
    template = build_policy(select_default_network(inputs), inputs, outputs)
    return ActorCriticNetwork(nn.Identity(), actor, nn.Sequential(template.body, template.critic), outputs)


def _build_mlp_layers(feature_count: int, activation: type[nn.Module]) -> list[nn.Module]:
    first, second = nn.Linear(feature_count, MLP_WIDTH), nn.Linear(MLP_WIDTH, MLP_WIDTH)
    return [_initialize_layer(first), activation(), _initialize_layer(second), activation()]


def _build_cnn(net: str, inputs: InputSpace) -> nn.Sequential:
    convolutions, width = CNN_ARCHITECTURES[net]
    channels, rows, columns = inputs.chw
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        if min(rows, columns) < kernel:
            raise InputError(f"learner.net: frames of shape {inputs.shape} are too small for {net}; use mlp.")
        layer = nn.Conv2d(channels, filters, kernel, stride) if layers else PixelConv(inputs, filters, kernel, stride)
        layers += [_initialize_layer(layer), nn.ReLU(inplace=True)]
        channels, rows, columns = filters, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
    layers[-1:] = [nn.Flatten(), nn.ReLU()]  # this order avoids mixed memory layouts in the ReLU's backward pass
    layers += [_initialize_layer(nn.Linear(channels * rows * columns, width)), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _initialize_layer(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer
