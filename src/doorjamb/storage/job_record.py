"""The content of `job.json`, which identifies the command that owns an output directory."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from doorjamb.config.loading import PATH_KEYS, find_referenced_paths, flatten_keys
from doorjamb.config.recipe import Recipe
from doorjamb.exceptions import InputError
from doorjamb.utils.files import JOB_FILE, compute_file_sha256, read_json
from doorjamb.utils.redaction import Redactor, redact_settings, shorten_paths
from doorjamb.utils.user_code import compute_code_digest

RESUMABLE_COMMANDS = ("run", "sweep")


class JobRecord(BaseModel):
    """A command with its settings and inputs. The device and the thread count are not part of it."""

    format: Literal[1]
    verb: Literal["run", "sweep", "evaluate", "audit", "repair", "perturb", "report"]
    settings: dict[str, Any]
    inputs: dict[str, str | None] = {}  # content digests; None for an in-memory object
    sources: dict[str, str] | None = None  # the names of the inputs that are arguments, not settings
    path_digests: dict[str, str] = {}  # for the paths in `kwargs` and `options` that `settings` shortens
    data_path: str | None = None  # `task.data`, relative to the output directory
    outputs: list[str] = []  # the files that the command writes in addition to the standard ones

    @classmethod
    def from_recipe(
        cls, command: str, recipe: Recipe, inputs: Mapping[str, str | None], sources: Mapping[str, str]
    ) -> Self:
        settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"device", "threads", "sweep"})
        file_digests = {
            f"{key} file": (compute_code_digest if path.suffix == ".py" else compute_file_sha256)(path)
            for key, path in find_referenced_paths(settings).items()
            if path.is_file()
        }
        fields = {"settings": settings, "inputs": file_digests | dict(inputs), "sources": sources or None}
        return cls.model_validate({"format": 1, "verb": command, **fields})

    @classmethod
    def read_from(cls, directory: Path) -> Self:
        try:
            return cls.model_validate(read_json(directory / JOB_FILE))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{directory / JOB_FILE} is damaged or was not written by doorjamb ({problem['loc'][0]}: "
                f"{problem['msg']})."
            ) from None

    @property
    def is_resumable(self) -> bool:
        return self.verb in RESUMABLE_COMMANDS

    def compute_digest(self, *, include_credentials: bool = False) -> str:
        """Return the suffix of the default directory name. Version 0.4 included credentials in it."""
        settings = self.settings if include_credentials else redact_settings(self.settings)
        identity = {"verb": self.verb, "settings": settings, "inputs": self.inputs}
        identity |= {"sources": self.sources} if self.sources else {}
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]

    def create_redacted_copy(self) -> Self:
        """Return the record as it is stored. Version 0.4 stored records unredacted."""
        path_digests = {
            key: hashlib.sha256(repr(value).encode()).hexdigest()
            for key, value in flatten_keys(redact_settings(self.settings)).items()
            if key not in PATH_KEYS and shorten_paths(repr(value)) != repr(value)
        }
        update = {"settings": self.settings, "sources": self.sources, "path_digests": path_digests | self.path_digests}
        return self.model_copy(update=Redactor(self.settings).redact_value(update))

    def find_differences(self, stored: Self) -> list[str]:
        """Return the keys that prevent this command from using the directory of `stored`."""
        current_values, stored_values = (record._get_identity(stored.sources is not None) for record in (self, stored))
        return [key for key in current_values | stored_values if current_values.get(key) != stored_values.get(key)]

    def _get_identity(self, include_sources: bool) -> dict[str, Any]:
        record = self.create_redacted_copy()
        settings = {
            key: os.path.basename(value.rstrip("/")) if key in PATH_KEYS and isinstance(value, str) else value  # noqa: PTH119
            for key, value in flatten_keys(record.settings).items()
        }
        identity = {"command": self.verb} | settings | record.path_digests
        if self.is_resumable:  # files are identified by their content, so they may move
            return identity | {f"content of {name}": digest for name, digest in self.inputs.items()}
        return identity | (record.sources or {} if include_sources else {})
