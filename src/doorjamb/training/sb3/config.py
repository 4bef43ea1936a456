"""The settings of a Stable-Baselines3 learner."""

from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from doorjamb.config.learner import SB3_ALGORITHM_PACKAGES, SB3_PREFIX, LearnerSettings
from doorjamb.exceptions import InputError, build_missing_extra_error

# Constructor arguments that are not options, each with the recipe key that replaces it.
RESERVED_OPTIONS = {
    "env": "task.env",
    "seed": "seed",
    "device": "device",
    "tensorboard_log": "tensorboard",
    "verbose": "tensorboard",
    "_init_setup_model": "learner.name",
}


@dataclass(frozen=True)
class Sb3Config:
    """`LearnerSettings` for a Stable-Baselines3 algorithm, with defaults resolved."""

    name: str
    steps: int
    options: dict[str, Any]
    envs: int = 1
    terminal_on_life_loss: bool = True
    auto_fire: bool = True

    @property
    def class_name(self) -> str:
        return self.name.removeprefix(SB3_PREFIX)

    @property
    def package(self) -> str:
        return SB3_ALGORITHM_PACKAGES[self.class_name]

    @classmethod
    def from_settings(cls, settings: LearnerSettings, *, fine_tuning: bool = False) -> Sb3Config:
        """Validate `settings`, and that the algorithm's package is installed, without importing it."""
        values, supported_keys = settings.model_dump(exclude_none=True), {field.name for field in fields(cls)}
        if fine_tuning:
            raise InputError(
                f"learner.name: {settings.name} trains from scratch. To fine-tune learner.init or the model of "
                "[pretrain], use ppo or a2c."
            )
        if unsupported_keys := sorted(values.keys() - supported_keys):
            raise InputError(
                f"learner.{unsupported_keys[0]} does not apply to {settings.name}. Remove the key, and give the "
                "algorithm's own arguments, such as learning_rate or policy_kwargs, in learner.options."
            )
        values |= {"steps": settings.get_required_steps(), "options": settings.options or {}}
        config = cls(**values)
        if reserved_keys := sorted(config.options.keys() & RESERVED_OPTIONS):
            key = reserved_keys[0]
            raise InputError(f"learner.options.{key} is not supported; use the recipe key {RESERVED_OPTIONS[key]}.")
        if not find_spec(config.package):
            raise build_missing_extra_error("sb3", f"learner.name = {config.name}")
        return config
