"""Model file formats by suffix. To add one, write a module with a `ModelLoader` and add its entry here."""

from collections.abc import Callable
from pathlib import Path

from doorjamb.config.model import ModelSettings
from doorjamb.models.model import Model
from doorjamb.utils.registry import Registry

# A loader runs no code from the file, and reads it inside `limits.limit_loading_memory`. Its module may be any
# `nn.Module`, so `Model(module, ModelSpec(), str(path))` suffices: `load_model` adds the adapter and the file's digest,
# applies `model.normalize` and `model.act`, and converts exceptions to `InputError`.
type ModelLoader = Callable[[Path, ModelSettings], Model]

MODEL_FORMATS: Registry[ModelLoader] = Registry(
    "model",
    "doorjamb.models.formats",
    {
        "safetensors": "native:load_native_model",
        "zip": "sb3.loading:load_sb3_model",
        "onnx": "onnx.loading:load_onnx_model",
    },
)

# A writer stores a model that came from its format, with new weights, and returns notes for the user. "safetensors" is
# the state dict of a user's module.
type ModelWriter = Callable[[Model, Path], list[str]]

MODEL_WRITERS: Registry[ModelWriter] = Registry(
    "model",
    "doorjamb.models.formats",
    {
        "safetensors": "write_back:write_state_dict",
        "zip": "sb3.writing:write_sb3_model",
        "onnx": "onnx.writing:write_onnx_model",
    },
)
