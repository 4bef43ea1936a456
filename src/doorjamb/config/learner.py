"""The `[learner]` and `[pretrain]` tables."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from doorjamb.config.types import (
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
)
from doorjamb.exceptions import InputError
from doorjamb.utils.user_code import parse_code_path

SB3_PREFIX = "sb3:"
SB3_ALGORITHM_PACKAGES = {
    **dict.fromkeys(("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3"), "stable_baselines3"),
    **dict.fromkeys(("QRDQN", "TQC", "TRPO"), "sb3_contrib"),
}
LEARNER_NAMES = ("a2c", "ppo", "supervised", *(f"{SB3_PREFIX}{name}" for name in SB3_ALGORITHM_PACKAGES))
NETWORK_NAMES = ("nips", "nature", "mlp", "vgg", "vgg-small")


def _normalize_learner_name(name: str) -> str:
    for known_name in LEARNER_NAMES:
        if known_name.lower() == name.lower():
            return known_name
    raise ValueError(f"expected one of {', '.join(LEARNER_NAMES)}")


def _normalize_network_name(name: str) -> str:
    if name.lower() in NETWORK_NAMES:
        return name.lower()
    if not parse_code_path(name):
        raise ValueError(f"expected one of {', '.join(NETWORK_NAMES)}, or file.py:function")
    return name


class LearnerSettings(SettingsModel):
    """An omitted key takes a default that depends on the learner and the task."""

    name: Annotated[str, AfterValidator(_normalize_learner_name)] | None = None
    """`ppo` (the default), `a2c`, `supervised` for images, or a Stable-Baselines3 algorithm such as `sb3:DQN`."""
    net: Annotated[str, AfterValidator(_normalize_network_name)] | None = None
    """`nips`, `nature`, `mlp`, `vgg`, `vgg-small` or `file.py:function`. With `init`, that model's architecture."""
    options: dict[str, Any] | None = None
    """Keyword arguments for a Stable-Baselines3 algorithm."""
    init: str | None = None
    """A MODEL to fine-tune."""
    steps: PositiveInt | None = None
    """Environment steps, rounded up to a multiple of `envs`."""
    envs: Annotated[PositiveInt, Field(le=4096)] | None = None
    """The number of parallel environments."""
    rollout: Annotated[PositiveInt, Field(le=65536)] | None = None
    """Steps of each environment between updates."""
    epochs: PositiveInt | None = None
    """Passes over a rollout, or over the training images."""
    minibatches: PositiveInt | None = None
    """Gradient steps per pass over a rollout."""
    batch: PositiveInt | None = None
    """Images per gradient step."""
    optimizer: Literal["adam", "rmsprop"] | None = None
    """`rmsprop` is TensorFlow's variant, with the loss multiplied by 5, as in TrojDRL."""
    learning_rate: PositiveFloat | None = None
    """The initial learning rate; for images, the peak learning rate."""
    final_learning_rate: NonNegativeFloat | None = None
    """The learning rate decays linearly to this value. By default 7% of `learning_rate`."""
    decay_steps: PositiveInt | None = None
    """The step at which the learning rate reaches `final_learning_rate`, by default `steps`. It may exceed `steps`."""
    gamma: Fraction | None = None
    """The discount factor."""
    gae_lambda: Fraction | None = None
    """The λ of generalised advantage estimation; 1 gives n-step returns."""
    clip: PositiveFloat | None = None
    """PPO's clipping range for the probability ratio."""
    entropy: NonNegativeFloat | None = None
    """The coefficient of the entropy bonus."""
    value: NonNegativeFloat | None = None
    """The coefficient of the critic's mean squared error."""
    anchor: NonNegativeFloat | None = None
    """The coefficient of the KL divergence from the initial policy, applied in every state. By default 0."""
    max_grad_norm: PositiveFloat | None = None
    """Gradients are clipped to this global norm."""
    min_log_prob: Annotated[float, Field(lt=0)] | Literal["none"] | None = None
    """Negative advantages are zeroed for actions with a lower log-probability. `none` disables this."""
    max_log_ratio: PositiveFloat | Literal["none"] | None = None
    """PPO ignores samples whose log probability ratio exceeds this, by default 5. `none` disables this."""
    normalize_advantages: bool | None = None
    """Standardise the advantages of each rollout. By default true for `ppo` and false for `a2c`."""
    normalize_returns: bool | None = None
    """Train the critic on standardised returns (PopArt). By default true, except on Atari."""
    correct_value_bias: bool | None = None
    """Shift all value estimates by their mean error after each rollout. By default true, except on Atari."""
    normalize_observations: bool | None = None
    """`mlp` standardises observations by running statistics and clips them to ±10. By default true."""
    subtract_background: bool | None = None
    """`nips` and `nature` subtract each pixel's median under a random policy. By default true."""
    weight_init: Literal["orthogonal", "uniform"] | None = None
    """By default `orthogonal`, with zero biases. `uniform` draws weights and biases from ±1/√fan-in."""
    terminal_on_life_loss: bool | None = None
    """A lost life ends the return, without resetting the environment. By default true."""
    auto_fire: bool | None = None
    """Atari: in training, press FIRE after a reset and in place of the action after a lost life. By default true."""
    mixed_precision: bool | None = None
    """Train a policy in bfloat16 where the hardware supports it. By default true for image observations."""
    augment: bool | None = None
    """Apply random affine transforms and gamma changes to training images."""

    @property
    def uses_sb3(self) -> bool:
        return (self.name or "").startswith(SB3_PREFIX)

    def get_required_steps(self) -> int:
        if self.steps is None:
            raise InputError("learner.steps is required: set the number of environment steps to train for.")
        return self.steps
