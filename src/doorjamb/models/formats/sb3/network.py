"""Rebuilding the actor of a Stable-Baselines3 or sb3-contrib policy from its state dict."""

import re

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from doorjamb.core.spaces import OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.env_wrappers import is_sb3_image_space
from doorjamb.models.formats.sb3.archive import CUSTOM_CODE_HINT, Sb3Archive
from doorjamb.models.networks.actor_critic import ActionRange

ACTIVATIONS = ("ReLU", "Tanh", "ELU", "LeakyReLU", "GELU", "SiLU", "Mish", "Sigmoid", "SELU", "Softplus", "ReLU6")
NATURE_CNN_STRIDES = (4, 2, 1)
DEFAULT_CLIP_MEAN = 2.0
SOURCE_PREFIX_ATTRIBUTE = "sb3_prefix"  # on each layer: the prefix of its keys in policy.pth
SAC_LOG_STD_RANGE = (-20.0, 2.0)
POLICY_MODULES = (
    *(f"stable_baselines3.{name}.policies" for name in ("common", "a2c", "ppo", "dqn", "sac", "td3")),
    *(f"sb3_contrib.{name}.policies" for name in ("ars", "qrdqn", "tqc")),
)


class ImagePreprocessing(nn.Module):
    """Transposes channels-last images to `shape`, and divides them by `scale`."""

    def __init__(self, shape: tuple[int, ...], scale: float) -> None:
        super().__init__()
        self.shape, self.scale = shape, scale

    def forward(self, images: Tensor) -> Tensor:
        return (images if images.shape[1:] == self.shape else images.permute(0, 3, 1, 2)) / self.scale


class ActionClipping(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, outputs: OutputSpace) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(outputs.low))
        self.register_buffer("high", torch.tensor(outputs.high))

    def forward(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)


class ConstantLogStd(nn.Module):
    log_std: Tensor

    def __init__(self, log_std: Tensor) -> None:
        super().__init__()
        self.register_buffer("log_std", log_std)

    def forward(self, features: Tensor) -> Tensor:
        return self.log_std


class Sb3Actor(nn.Module):
    """Maps observations to logits, Q-values or the deterministic continuous action."""

    def __init__(
        self, body: list[nn.Module], head: nn.Module, bounding: list[nn.Module], log_std: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.body, self.head, self.bounding = nn.Sequential(*body), head, nn.Sequential(*bounding)
        self.log_std = None if log_std is None else log_std.requires_grad_(False)
        self.has_action_std = log_std is not None

    def forward(self, observations: Tensor) -> Tensor:
        return self.bounding(self.head(self.body(observations)))

    def sample_gaussian_actions(self, observations: Tensor, noise: Tensor) -> Tensor:
        assert self.log_std is not None
        features = self.body(observations)
        return self.bounding(self.head(features) + self.log_std(features).exp() * noise)


class ActorBuilder:
    """Builds the `Sb3Actor` of an archive, with one method for each family of algorithms."""

    def __init__(self, archive: Sb3Archive, observation_space: Box, outputs: OutputSpace) -> None:
        self._archive, self._tensors = archive, archive.tensors
        self._observation_space, self._outputs = observation_space, outputs

    def build_actor(self) -> Sb3Actor:
        if self._archive.data["policy_class"].get("__module__") not in POLICY_MODULES:
            raise InputError(f"{self._archive.path} has a custom or unsupported policy class. {CUSTOM_CODE_HINT}")
        if "action_net.weight" in self._tensors:
            return self._build_actor_critic()
        if self._find_linear_names("action_net"):
            return self._build_ars()
        if self._find_linear_names("actor.mu"):
            return self._build_squashed_actor()
        for network in ("q_net", "quantile_net"):
            if self._find_linear_names(f"{network}.{network}"):
                return self._build_q_network(network)
        raise InputError(
            f"{self._archive.path} is not an A2C, ARS, DDPG, DQN, PPO, QR-DQN, SAC, TD3, TQC or TRPO agent. "
            f"{CUSTOM_CODE_HINT}"
        )

    def _build_actor_critic(self) -> Sb3Actor:
        """A2C, PPO and TRPO."""
        prefix = "pi_" if any(key.startswith("pi_features") for key in self._tensors) else ""
        *hidden, head = self._build_linears("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net")
        log_std = None
        if "log_std" in self._tensors and self._tensors["log_std"].dim() == 1:  # gSDE stores a matrix
            log_std = ConstantLogStd(self._copy_tensor("log_std").reshape(len(self._outputs)))
        bounding = self._build_bounding(squash=self._archive.get_policy_flag("squash_output"))
        return Sb3Actor(self._build_body(prefix, hidden, "Tanh"), head, bounding, log_std)

    def _build_ars(self) -> Sb3Actor:
        *hidden, head = self._build_linears("action_net")
        is_linear_policy = self._archive.parse_attribute("policy_class").short_name == "ARSLinearPolicy"
        bounding = self._build_bounding(squash=self._archive.get_policy_flag("squash_output", not is_linear_policy))
        return Sb3Actor(self._build_body("", hidden, "ReLU"), head, bounding)

    def _build_squashed_actor(self) -> Sb3Actor:
        """SAC, TQC, TD3 and DDPG."""
        *hidden, head = self._build_linears("actor.latent_pi", "actor.mu")
        bounding, log_std = self._build_bounding(squash=True), None
        if "actor.log_std.weight" in self._tensors:
            log_std = nn.Sequential(*self._build_linears("actor.log_std"), nn.Hardtanh(*SAC_LOG_STD_RANGE))
        clip_mean = float(self._archive.policy_options.get("clip_mean", DEFAULT_CLIP_MEAN))
        if "actor.log_std" in self._tensors and clip_mean > 0:  # gSDE
            bounding.insert(0, nn.Hardtanh(-clip_mean, clip_mean))
        return Sb3Actor(self._build_body("actor.", hidden, "ReLU"), head, bounding, log_std)

    def _build_q_network(self, network: str) -> Sb3Actor:
        """DQN and QR-DQN. The mean over quantiles is linear, so it is folded into the last layer."""
        *hidden, head = self._build_linears(f"{network}.{network}")
        if network == "quantile_net":
            for name, tensor in list(head.named_parameters()):
                setattr(head, name, nn.Parameter(tensor.detach().unflatten(0, (-1, len(self._outputs))).mean(0)))
        return Sb3Actor(self._build_body(f"{network}.", hidden, "ReLU"), head, [])

    def _build_bounding(self, *, squash: bool) -> list[nn.Module]:
        if not self._outputs.continuous:
            return []
        return [nn.Tanh(), ActionRange(self._outputs)] if squash else [ActionClipping(self._outputs)]

    def _build_body(self, prefix: str, hidden_layers: list[nn.Module], default_activation: str) -> list[nn.Module]:
        recorded_name = str(self._archive.policy_options.get("activation_fn", default_activation))
        # The module path is part of the comparison, because a custom class can have the name of one of PyTorch's.
        name = recorded_name.removeprefix("<class 'torch.nn.modules.activation.").removesuffix("'>")
        if name not in ACTIVATIONS:
            raise InputError(f"{self._archive.path} uses the activation {recorded_name}. {CUSTOM_CODE_HINT}")
        layers = self._build_features_extractor(f"{prefix}features_extractor")
        for layer in hidden_layers:
            layers += [layer, getattr(nn, name)()]
        return layers

    def _build_features_extractor(self, prefix: str) -> list[nn.Module]:
        extractor = str(self._archive.policy_options.get("features_extractor_class", "stable_baselines3."))
        if "stable_baselines3." not in extractor:
            raise InputError(f"{self._archive.path} has a custom features extractor, {extractor}. {CUSTOM_CODE_HINT}")
        space = self._observation_space
        layers: list[nn.Module] = []
        if len(space.shape) == 3:
            is_scaled = is_sb3_image_space(space) and self._archive.get_policy_flag("normalize_images", True)
            layers.append(ImagePreprocessing(space.shape, 255.0 if is_scaled else 1.0))
        if f"{prefix}.cnn.0.weight" not in self._tensors:
            return [*layers, nn.Flatten()]
        for index, stride in enumerate(NATURE_CNN_STRIDES):
            layers += [self._load_weights(nn.Conv2d(1, 1, 1, stride), f"{prefix}.cnn.{2 * index}"), nn.ReLU()]
        return [*layers, nn.Flatten(), *self._build_linears(f"{prefix}.linear"), nn.ReLU()]

    def _find_linear_names(self, prefix: str) -> list[str]:
        pattern = re.compile(rf"({re.escape(prefix)}(\.\d+)?)\.weight")
        names = [match[1] for key in self._tensors if (match := pattern.fullmatch(key))]
        return sorted(names, key=lambda name: (len(name), name))

    def _build_linears(self, *prefixes: str) -> list[nn.Module]:
        names = [name for prefix in prefixes for name in self._find_linear_names(prefix)]
        return [self._load_weights(nn.Linear(1, 1, bias=f"{name}.bias" in self._tensors), name) for name in names]

    def _load_weights(self, layer: nn.Module, prefix: str) -> nn.Module:
        for name, _ in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(self._copy_tensor(f"{prefix}.{name}")))
        setattr(layer, SOURCE_PREFIX_ATTRIBUTE, prefix)
        return layer

    def _copy_tensor(self, key: str) -> Tensor:
        """Return a dense float32 copy. The allocation fails here if the stored tensor is a huge broadcast view."""
        return torch.empty(self._tensors[key].shape).copy_(self._tensors[key].detach())
