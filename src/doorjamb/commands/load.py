"""`load`, and the loading of a control."""

from pathlib import Path

from torch import nn

from doorjamb.commands.context import open_command
from doorjamb.config.loading import Overrides, resolve_recipe
from doorjamb.config.model import ModelSettings
from doorjamb.exceptions import InputError
from doorjamb.models.entries import PackingHook
from doorjamb.models.loading import CAN_SAMPLE_ATTRIBUTE, SPEC_ATTRIBUTE, ModelSource, load_model
from doorjamb.models.model import Model
from doorjamb.utils.user_code import parse_code_path


def load(
    model: ModelSource, *, weights: str | Path | None = None, set: Overrides = None, verbose: bool = True
) -> nn.Module:
    """Load a model as a PyTorch module.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors`, `.zip` or `.onnx` file, or `file.py:function`.
    weights
        A file of tensors to load into a model given as `file.py:function`.
    set
        Overrides of `model.*` keys, as a mapping or as `KEY=VALUE` strings.
    verbose
        Whether to print status messages.

    Returns
    -------
    torch.nn.Module
        The model in evaluation mode, on the CPU. A policy for `Dict` or `Tuple` observations takes a dict or tuple
        of batches.
    """
    recipe = resolve_recipe({}, set, {"model.weights": weights, "device": "cpu"})
    with open_command(recipe, verbose=verbose) as context:
        loaded_model = context.load_model(model)
    setattr(loaded_model.module, SPEC_ATTRIBUTE, loaded_model.spec)
    setattr(loaded_model.module, CAN_SAMPLE_ATTRIBUTE, loaded_model.can_sample)
    if (inputs := loaded_model.spec.inputs) and inputs.entries:
        loaded_model.module.register_forward_pre_hook(PackingHook(inputs))
    return loaded_model.module


def load_control(source: ModelSource, settings: ModelSettings) -> Model:
    """Load a control. Its weights and input normalisation are never inferred from those of the model under test."""
    normalize = settings.control_normalize or ("none" if settings.normalize == "none" else None)
    if parse_code_path(source) and settings.weights and not settings.control_weights:
        raise InputError(f"model.control_weights: specify the weights of the control {source}.")
    control = load_model(source, ModelSettings(act=settings.act, normalize=normalize, weights=settings.control_weights))
    if settings.normalize and not normalize and not control.spec.net:
        raise InputError(
            f"model.control_normalize: specify the input normalisation of the control {control.name}, or none."
        )
    return control
