"""`export`: write any model as an ONNX file."""

import logging
from pathlib import Path

import torch

from doorjamb.commands.context import CommandContext, open_command
from doorjamb.config.loading import Overrides, resolve_recipe
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.classifier import get_declared_image_size, prepare_classifier
from doorjamb.models.formats.onnx.export import export_onnx
from doorjamb.models.loading import ModelSource
from doorjamb.models.model import Model
from doorjamb.utils.files import expand_user_path

logger = logging.getLogger(__name__)


def export(
    model: ModelSource,
    *,
    out: str | Path,
    env: str | InMemoryEnv | None = None,
    weights: str | Path | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> Path:
    """Write a model as an ONNX file, after checking that onnxruntime computes the same outputs.

    The graph maps the float32 batch "input" to "output": logits, Q-values or action means. It takes observations in
    the environment's units, or images in 0..1 with the channels first, and contains any input normalisation.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors`, `.zip` or `.onnx` file, `file.py:function`, or a module.
    out
        The `.onnx` file to write. An existing file is replaced.
    env
        The environment of a policy whose file does not record its observations, such as `file.py:function`.
        A classifier needs `model.size` instead.
    weights
        A file of tensors to load into a model given as `file.py:function`.
    set
        Overrides of `model.*` and `task.*` keys, as a mapping or as `KEY=VALUE` strings.
    verbose
        Whether to print status messages.

    Returns
    -------
    pathlib.Path
        The file that was written.
    """
    path = expand_user_path(out)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"--out {out}: expected the name of a file that ends in .onnx.")
    recipe = resolve_recipe({}, set, {"task.env": env, "model.weights": weights, "device": "cpu"})
    with open_command(recipe, verbose=verbose) as context:
        loaded_model = context.load_model(model)
        if loaded_model.path and path.exists() and path.samefile(loaded_model.path):
            raise InputError(f"--out {out} is the model's own file. Nothing was changed; choose another --out.")
        prepared_model = _prepare_model(context, loaded_model, env)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"--out {out}: {error.strerror}.") from error
        max_difference = export_onnx(prepared_model, path)
        logger.info("In onnxruntime, its outputs differ from the model's by at most %.1e.", max_difference)
        for note in prepared_model.notes:
            logger.info("Note: %s", note)
        if (inputs := prepared_model.spec.inputs) and inputs.entries:
            logger.info("The graph takes these entries, flattened and in sequence: %s.", inputs.describe_entries())
        if prepared_model.spec.wrappers:
            logger.warning(
                "The graph takes observations after the time feature or frame stack of the Zoo's config.yml."
            )
    return path


def _prepare_model(context: CommandContext, model: Model, env: str | InMemoryEnv | None) -> Model:
    recipe = context.recipe
    if env is not None or recipe.task.env or recipe.task.data:
        return context.open_task(model, env).validate_model(model)
    if recipe.model.size and (size := get_declared_image_size(model, recipe.model.size)):
        return prepare_classifier(model, size, None, torch.device("cpu"))
    return model
