"""Loading a Stable-Baselines3 zip as a `Model`."""

import dataclasses
import hashlib
import math
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from doorjamb.config.model import ModelSettings
from doorjamb.exceptions import InputError
from doorjamb.models.adapter import add_normalization
from doorjamb.models.env_wrappers import EnvWrappers, is_sb3_image_space
from doorjamb.models.formats.sb3.archive import Sb3Archive, read_sb3_archive
from doorjamb.models.formats.sb3.multi_input import MultiInputActorBuilder
from doorjamb.models.formats.sb3.network import ActorBuilder
from doorjamb.models.formats.sb3.normalization_detection import (
    build_missing_statistics_error,
    has_vec_normalize_evidence,
)
from doorjamb.models.formats.sb3.spaces import read_action_space, read_observation_space
from doorjamb.models.formats.sb3.zoo import ZooConfig, is_zoo_archive, read_zoo_config
from doorjamb.models.limits import limit_loading_memory
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.normalization import Normalization, load_normalization
from doorjamb.utils.files import compute_file_sha256

ATARI_SHAPE = (4, 84, 84)


def load_sb3_model(path: Path, settings: ModelSettings) -> Model:
    """Load a zip, with the preprocessing that its Zoo directory specifies if it is in one."""
    zoo_config = read_zoo_config(path) if is_zoo_archive(path) else None
    with limit_loading_memory(path):
        archive = read_sb3_archive(path)
        try:
            model = _build_model(archive)
            if zoo_config:
                return _apply_zoo_config(model, zoo_config, settings)
            return _check_vec_normalize(model, archive) if settings.normalize is None else model
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged, or is not a supported policy: {error!r:.300}.") from error


def _build_model(archive: Sb3Archive) -> Model:
    if any("lstm" in key for key in archive.tensors):
        raise InputError(f"{archive.path} is a recurrent policy (RecurrentPPO, LSTM), which is not supported.")
    (inputs, recorded), outputs = read_observation_space(archive), read_action_space(archive)
    if inputs.entries:
        actor = MultiInputActorBuilder(archive, recorded.space, inputs, outputs).build_actor()
    else:
        actor = ActorBuilder(archive, recorded.space, outputs).build_actor()
    has_logits = "action_net.weight" in archive.tensors and not outputs.continuous
    # The Zoo evaluates Atari agents by sampling, and all others with `deterministic=True`.
    samples = has_logits and _is_atari_space(recorded.space)
    return Model(
        actor,
        ModelSpec("policy", None, inputs, outputs, "sample" if samples else "greedy"),
        str(archive.path),
        compute_file_sha256(archive.path),
        can_sample=has_logits or actor.has_action_std,
        recorded_observations=recorded,
    )


def _is_atari_space(space: Box) -> bool:
    return space.shape == ATARI_SHAPE and is_sb3_image_space(space)


def _check_vec_normalize(model: Model, archive: Sb3Archive) -> Model:
    """Refuse an agent that needs statistics, or record its last observations for a check against the environment."""
    assert model.recorded_observations
    if has_vec_normalize_evidence(archive, model.recorded_observations.space):
        raise build_missing_statistics_error(model.name)
    if (pair := archive.read_last_observations()) is None:
        return model
    recorded = dataclasses.replace(
        model.recorded_observations, last_pair=pair, last_episodes=archive.read_last_episodes()
    )
    return dataclasses.replace(model, recorded_observations=recorded)


def _apply_zoo_config(model: Model, config: ZooConfig, settings: ModelSettings) -> Model:
    inputs = model.spec.inputs
    assert inputs
    uses_zoo_statistics = settings.normalize is None and config.statistics_path is not None
    statistics = load_normalization(str(config.statistics_path) if uses_zoo_statistics else settings.normalize)
    if statistics and uses_zoo_statistics:  # `load_model` applies `settings.normalize`
        sha256 = hashlib.sha256(f"{model.sha256}{statistics.model_dump_json()}".encode()).hexdigest()
        module = add_normalization(model.module, Normalization(statistics))
        model = dataclasses.replace(model, module=module, sha256=sha256)
        has_float_image = any(entry.space.is_image and entry.dtype != "uint8" for entry in inputs.entries)
        if inputs.is_image or has_float_image:  # the zip records the space of normalised images
            model = dataclasses.replace(model, recorded_observations=None, has_custom_scaling=True)
    wrappers = None
    if config.time_feature or config.frame_stack > 1:
        # The Zoo pads the stack with zeros after normalisation, which equals the mean before it.
        padding = tuple(np.ravel(statistics.mean).tolist()) if statistics and config.frame_stack > 1 else None
        wrappers = EnvWrappers(math.prod(inputs.shape), config.time_feature, config.frame_stack, padding)
    if config.unsupported_wrappers:
        names = ", ".join(config.unsupported_wrappers)
        model = model.copy_with_note(f"The agent was trained with {names}, which the environment must apply itself.")
    return model.copy_with_spec(env=config.env, wrappers=wrappers)
