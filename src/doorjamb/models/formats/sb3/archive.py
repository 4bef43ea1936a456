"""The contents of a Stable-Baselines3 zip."""

import base64
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from doorjamb.exceptions import InputError
from doorjamb.models.inert_pickle import decode_array, get_items, parse_pickle
from doorjamb.models.limits import open_archive
from doorjamb.models.weights import parse_checkpoint

NORMALIZED_KEY = "doorjamb_normalized"  # in a zip that doorjamb wrote without the pickles that show VecNormalize
CUSTOM_CODE_HINT = "Give it as file.py:function, with a function that loads it and returns the network."


@dataclass(frozen=True)
class Sb3Archive:
    path: Path
    data: dict[str, Any]  # the algorithm's attributes; those that JSON cannot represent contain a pickle
    tensors: dict[str, Tensor]  # the policy's state dict

    @property
    def policy_options(self) -> dict[str, Any]:
        return self.data.get("policy_kwargs") or {}

    @property
    def is_off_policy(self) -> bool:
        return not any(key.startswith("action_net.") for key in self.tensors)

    def get_policy_flag(self, key: str, default: bool = False) -> bool:
        """Return a Boolean from `policy_kwargs`, which older versions stored as text."""
        return str(self.policy_options.get(key, default)) == "True"

    def parse_attribute(self, key: str) -> Any:
        """Return the pickled attribute `key` as inert data."""
        return parse_pickle(base64.b64decode(self.data[key][":serialized:"]))

    def read_observations(self, key: str) -> np.ndarray:
        """Return the batch of observations in the attribute `key`. The entries of a dict are packed."""
        value = self.parse_attribute(key)
        if not (isinstance(value, dict) or getattr(value, "items", None)):
            return decode_array(value)
        names = get_items(self.parse_attribute("observation_space").state["spaces"])
        arrays = [decode_array(get_items(value)[name]) for name in names]
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)

    def read_last_observations(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return `_last_obs` and `_last_original_obs` of an off-policy algorithm, with one row per environment.

        Under VecNormalize they are one observation, normalised and raw. Otherwise the first follows the second.
        """
        keys = ("_last_obs", "_last_original_obs")
        if not self.is_off_policy or not all(self.data.get(key) for key in keys):
            return None
        last, original = map(self.read_observations, keys)
        return (last, original) if last.shape == original.shape and last.ndim > 1 else None

    def read_last_episodes(self) -> tuple[tuple[float, int], ...]:
        """Return the return and length of each of the last training episodes."""
        episodes = self.data.get("ep_info_buffer") or []
        if isinstance(episodes, dict):
            episodes = self.parse_attribute("ep_info_buffer").elements
        return tuple((decode_array(episode["r"]).item(), decode_array(episode["l"]).item()) for episode in episodes)


def read_sb3_archive(path: Path) -> Sb3Archive:
    try:
        with open_archive(path, path) as archive:
            data, content = dict(json.loads(archive.read("data"))), archive.read("policy.pth")
    except InputError:
        raise
    except KeyError as error:
        raise InputError(
            f"{path} is truncated, or is not a Stable-Baselines3 zip: it lacks data or policy.pth."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}.") from error
    if not isinstance(tensors := parse_checkpoint(content, path), dict):
        raise InputError(f"{path} is refused: policy.pth is a pickle that can run code, instead of a state dict.")
    return Sb3Archive(path, data, tensors)
