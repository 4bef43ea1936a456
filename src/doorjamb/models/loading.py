"""Loading a `Model` from any supported source."""

import copy
import dataclasses
from pathlib import Path

from torch import nn

from doorjamb import bundled
from doorjamb.config.model import ModelSettings
from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.models.adapter import add_normalization, ensure_adapter
from doorjamb.models.formats.native import read_model
from doorjamb.models.formats.registry import MODEL_FORMATS
from doorjamb.models.formats.sb3.zoo import find_zoo_archive
from doorjamb.models.graph import SerializedGraph
from doorjamb.models.limits import MAX_WEIGHT_BYTES, limit_loading_memory
from doorjamb.models.model import Model, ModelSpec, compute_module_digest
from doorjamb.models.normalization import Normalization, load_normalization
from doorjamb.models.precision import widen_half_tensors
from doorjamb.models.weights import build_missing_architecture_error, read_state_dict
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.files import compute_file_sha256, expand_user_path
from doorjamb.utils.user_code import load_function, parse_code_path, translate_user_errors

MODEL_FILE = "model.safetensors"
# Set on the result of `doorjamb.load`, so that commands treat it like the file that it came from.
SPEC_ATTRIBUTE, CAN_SAMPLE_ATTRIBUTE = "doorjamb_spec", "doorjamb_can_sample"

ModelSource = str | Path | nn.Module


def load_model(source: ModelSource, settings: ModelSettings | None = None) -> Model:
    """Load `source` on the CPU in evaluation mode, and apply `settings.weights`, `.normalize` and `.act`."""
    settings = settings or ModelSettings()
    if settings.weights and not parse_code_path(source):
        raise InputError("model.weights: --weights requires a model given as file.py:function.")
    with use_torch_seed(0):  # layers draw random initial weights before the stored ones are loaded
        model = _load_source(source, settings)
    _validate_module(model)
    module = model.module
    half_dtypes = {} if isinstance(module, SerializedGraph) else widen_half_tensors(module)
    if statistics := load_normalization(settings.normalize):
        module, model = add_normalization(module, Normalization(statistics)), model.copy_with_spec(net=None)
    elif not model.spec.net:
        module = ensure_adapter(module)
    return dataclasses.replace(
        model.copy_with_spec(act=settings.act or model.spec.act),
        module=module.cpu().eval(),
        half_dtypes=half_dtypes,
        has_custom_scaling=model.has_custom_scaling or settings.normalize is not None,
    )


def _validate_module(model: Model) -> None:
    if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in model.module.modules()):
        raise InputError(f"{model.name} is a recurrent network (LSTM, GRU or RNN), which is not supported.")
    tensors = model.module.state_dict()
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_WEIGHT_BYTES:
        raise InputError(f"{model.name} has more than the limit of {MAX_WEIGHT_BYTES >> 30} GiB of weights.")
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.isnan().any():
            raise InputError(f"{model.name} has NaN weights, in {name}.")


def _load_source(source: ModelSource, settings: ModelSettings) -> Model:
    if isinstance(source, nn.Module):
        with translate_user_errors(f"{type(source).__name__} cannot be copied"):
            module = copy.deepcopy(source)  # the caller's module keeps its mode, device and weights
        spec, can_sample = getattr(source, SPEC_ATTRIBUTE, ModelSpec()), getattr(source, CAN_SAMPLE_ATTRIBUTE, True)
        return Model(module, spec, type(source).__name__, compute_module_digest(source), can_sample=can_sample)
    if not isinstance(source, str | Path):
        raise InputError(
            f"A {type(source).__name__} is not a MODEL: give a torch.nn.Module, or save it and give the file."
        )
    if isinstance(source, str) and source in bundled.MODELS:
        if Path(source, MODEL_FILE).exists():
            raise InputError(f"{source} is both a bundled model and a run directory. Write ./{source}, or rename it.")
        return dataclasses.replace(read_model(bundled.MODELS[source]), name=source)
    if parse_code_path(source):
        return _load_from_code(str(source), settings.weights)
    path = expand_user_path(source)
    if path.is_dir():
        return dataclasses.replace(_load_file(find_model_file(path), settings), name=str(path))
    if not path.is_file():
        suggestion = format_suggestion(path.name, bundled.MODELS)
        raise InputError(f"There is no file, directory or bundled model {str(source)!r}. {suggestion}")
    return _load_file(path, settings)


def _load_from_code(reference: str, weights: str | None) -> Model:
    create_module = load_function(reference)
    with translate_user_errors(reference):
        module = create_module()
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}, not a torch.nn.Module.")
    if not weights:
        return Model(module, ModelSpec(), reference, compute_module_digest(module))
    with limit_loading_memory(path := expand_user_path(weights)):
        state_dict = read_state_dict(path)
    with translate_user_errors(f"--weights {weights} does not match {reference}"):
        module.load_state_dict(state_dict)
    return Model(module, ModelSpec(), reference, compute_file_sha256(path))


def find_model_file(directory: Path) -> Path:
    if (directory / MODEL_FILE).is_file():
        return directory / MODEL_FILE
    if archive := find_zoo_archive(directory):
        return archive
    raise InputError(
        f"{directory} has no {MODEL_FILE}, and is not an RL Zoo directory with ENV.zip and ENV/config.yml. "
        "If it is an unfinished run, run its command again."
    )


def _load_file(path: Path, settings: ModelSettings) -> Model:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in MODEL_FORMATS:
        load_format = MODEL_FORMATS.resolve_name(suffix)
        with translate_user_errors(f"{path} cannot be read as a .{suffix} model"):
            model = load_format(path, settings)
        return dataclasses.replace(
            model, sha256=model.sha256 or compute_file_sha256(path), path=path, is_untrusted=True
        )
    if suffix == "py":
        raise InputError(f"{path}: name the function that returns the model, as {path}:function.")
    with limit_loading_memory(path):
        read_state_dict(path)  # raises a more specific error for a damaged or unsafe file
    raise build_missing_architecture_error(path)
