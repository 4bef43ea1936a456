"""The learners' default hyperparameters for each kind of task."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from doorjamb.config.learner import LearnerSettings
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.utils.user_code import parse_code_path


@dataclass(frozen=True)
class ActorCriticConfig:
    """`LearnerSettings` for a policy, with defaults resolved. The `INITIALIZATION_DEFAULTS` are None in fine-tuning."""

    name: str
    steps: int
    envs: int
    rollout: int
    epochs: int
    minibatches: int
    optimizer: str
    learning_rate: float
    final_learning_rate: float
    decay_steps: int
    gamma: float
    gae_lambda: float
    clip: float
    entropy: float
    value: float
    max_grad_norm: float
    anchor: float
    min_log_prob: float | Literal["none"]
    max_log_ratio: float | Literal["none"]
    normalize_advantages: bool
    normalize_returns: bool
    correct_value_bias: bool
    terminal_on_life_loss: bool
    auto_fire: bool
    mixed_precision: bool
    normalize_observations: bool | None = None
    subtract_background: bool | None = None
    weight_init: str | None = None


# Properties of a network, which are fixed when it is created.
INITIALIZATION_DEFAULTS = {"normalize_observations": True, "subtract_background": True, "weight_init": "orthogonal"}
_COMMON_DEFAULTS = {
    "gamma": 0.99,
    "clip": 0.2,
    "optimizer": "adam",
    "max_grad_norm": 0.5,
    "value": 0.25,
    "gae_lambda": 0.95,
    "min_log_prob": -8.0,
    "max_log_ratio": 5.0,
    "anchor": 0.0,
    "terminal_on_life_loss": True,
    "auto_fire": True,
}
_A2C_DEFAULTS = {"rollout": 5, "epochs": 1, "minibatches": 1, "gae_lambda": 1.0}
TASK_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "image"): {
        "envs": 32, "rollout": 32, "epochs": 4, "minibatches": 4, "learning_rate": 7e-4, "clip": 0.15, "entropy": 0.02,
    },
    ("ppo", "discrete"): {
        "envs": 16, "rollout": 64, "epochs": 4, "minibatches": 4, "learning_rate": 2e-3, "entropy": 0.01,
        "min_log_prob": -300.0,
    },
    ("ppo", "continuous"): {
        "envs": 16, "rollout": 128, "epochs": 10, "minibatches": 8, "learning_rate": 1e-3, "entropy": 0.0,
    },
    ("a2c", "image"): _A2C_DEFAULTS | {
        "envs": 32, "optimizer": "rmsprop", "learning_rate": 0.0224, "entropy": 0.02, "max_grad_norm": 3.0,
    },
    ("a2c", "discrete"): _A2C_DEFAULTS | {"envs": 16, "rollout": 16, "learning_rate": 3e-3, "entropy": 0.003},
    ("a2c", "continuous"): _A2C_DEFAULTS | {
        "envs": 16, "rollout": 16, "learning_rate": 3e-3, "entropy": 0.0, "gae_lambda": 0.9,
    },
}  # fmt: skip
# Grid worlds have sparse rewards, which the noise of poisoned rewards outweighs if advantages sum over many steps.
# That noise also ends exploration, unless the entropy bonus is higher.
GRID_PPO_DEFAULTS = {"gae_lambda": 0.6, "entropy": 0.03}
FINE_TUNING_LEARNING_RATE_FACTOR = 0.6
FINAL_LEARNING_RATE_FACTOR = 0.07
SUPERVISED_FINE_TUNING_RATE = 5e-4


def build_actor_critic_config(
    settings: LearnerSettings,
    inputs: InputSpace,
    outputs: OutputSpace,
    *,
    fine_tuning: bool = False,
    is_atari: bool = False,
) -> ActorCriticConfig:
    """Resolve the defaults of `settings`. `fine_tuning` is whether training starts from a trained policy."""
    _validate_policy_settings(settings, fine_tuning)
    name = settings.name or "ppo"
    task_type = "image" if inputs.is_image or inputs.has_frames else "continuous" if outputs.continuous else "discrete"
    values: dict[str, Any] = _COMMON_DEFAULTS | TASK_DEFAULTS[name, task_type]
    if (name, task_type) == ("ppo", "discrete") and any(len(entry.shape) > 1 for entry in inputs.entries):
        values |= GRID_PPO_DEFAULTS
    values |= {
        "name": name,
        "normalize_advantages": name == "ppo",
        "normalize_returns": not is_atari,  # Atari rewards are clipped to ±1
        "correct_value_bias": not is_atari,
        "mixed_precision": inputs.is_image,
    }
    if fine_tuning:
        values["learning_rate"] *= FINE_TUNING_LEARNING_RATE_FACTOR
    else:
        values |= INITIALIZATION_DEFAULTS
    values |= settings.model_dump(include={field.name for field in fields(ActorCriticConfig)}, exclude_none=True)
    values["steps"] += -values["steps"] % values["envs"]
    values.setdefault("final_learning_rate", values["learning_rate"] * FINAL_LEARNING_RATE_FACTOR)
    values.setdefault("decay_steps", values["steps"])
    config = ActorCriticConfig(**values)
    if config.minibatches > (sample_count := config.envs * config.rollout):
        raise InputError(
            f"learner.minibatches: {config.minibatches} exceeds the {sample_count} samples of a rollout "
            "(learner.envs × learner.rollout)."
        )
    return config


def _validate_policy_settings(settings: LearnerSettings, fine_tuning: bool) -> None:
    if settings.name == "supervised":
        raise InputError("learner.name: supervised requires task.data; for task.env use ppo or a2c.")
    settings.get_required_steps()
    if settings.options:
        raise InputError(
            "learner.options applies only to Stable-Baselines3 algorithms, such as learner.name = sb3:PPO."
        )
    if settings.batch is not None or settings.augment is not None:
        raise InputError(
            "learner.batch and learner.augment apply only to classifiers; "
            "for a policy set learner.rollout and learner.minibatches."
        )
    if settings.anchor and not fine_tuning:
        raise InputError("learner.anchor penalises divergence from an initial policy; set learner.init or [pretrain].")
    for key in INITIALIZATION_DEFAULTS:
        if parse_code_path(settings.net) and getattr(settings, key) is not None:
            raise InputError(f"learner.{key} applies only to a bundled network, not to {settings.net}.")
        if fine_tuning and getattr(settings, key) is not None:
            raise InputError(
                f"learner.{key} applies only to a new network, and this training fine-tunes an existing one. "
                "Remove the key, or move it to [pretrain]."
            )


@dataclass(frozen=True)
class SupervisedConfig:
    """`LearnerSettings` for a classifier, with defaults resolved."""

    name: str = "supervised"
    epochs: int = 10
    batch: int = 64
    learning_rate: float = 2e-3
    augment: bool = True

    @classmethod
    def from_settings(cls, settings: LearnerSettings, *, fine_tuning: bool = False) -> SupervisedConfig:
        """Resolve the defaults of `settings`. `fine_tuning` is whether training starts from a trained classifier."""
        values = settings.model_dump(exclude_defaults=True, exclude={"net", "init"})
        supported_keys = {field.name for field in fields(cls)}
        if values.get("name", "supervised") != "supervised":
            raise InputError(f"learner.name: {settings.name} requires task.env; for task.data use supervised.")
        if unsupported_keys := sorted(values.keys() - supported_keys):
            raise InputError(
                f"learner.{unsupported_keys[0]}: the supervised learner accepts only "
                f"{', '.join(sorted(supported_keys))}."
            )
        if fine_tuning:
            values.setdefault("learning_rate", SUPERVISED_FINE_TUNING_RATE)
        return cls(**values)
