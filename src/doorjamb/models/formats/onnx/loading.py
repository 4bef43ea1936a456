"""Loading of an ONNX file as a `Model`."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

from doorjamb.config.model import ModelSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.exceptions import InputError, build_missing_extra_error
from doorjamb.models.formats.onnx.external_data import find_external_data_files
from doorjamb.models.formats.onnx.module import OnnxModule
from doorjamb.models.formats.onnx.outputs import select_output
from doorjamb.models.limits import limit_loading_memory
from doorjamb.models.model import Model, ModelSpec
from doorjamb.utils.files import compute_file_sha256

ACT_METADATA_KEY = "doorjamb.act"  # written by `export_onnx`


def load_onnx_model(path: Path, settings: ModelSettings) -> Model:
    if not find_spec("onnx"):
        raise build_missing_extra_error("onnx", str(path))
    from doorjamb.models.formats.onnx import parsing, writing

    data_files = find_external_data_files(path)
    with limit_loading_memory(path, *data_files):
        try:
            proto = parsing.read_proto(path)
            graph = parsing.parse_graph(proto)
            output = select_output(graph)
            module = OnnxModule(output.graph, graph.outputs)
            module.template = writing.build_template(proto, module.interpreter.weight_names)
        except InputError as error:
            raise InputError(f"{path}: {error}.") from error
        except Exception as error:
            raise InputError(f"{path} is damaged or is not an ONNX file: {error}") from error
    recorded_act = next((entry.value for entry in proto.metadata_props if entry.key == ACT_METADATA_KEY), None)
    act = output.act or (recorded_act if recorded_act in ("greedy", "sample") else None)
    notes = output.notes
    if module.input.action_masks:
        notes += ("The ONNX graph's action mask was set to allow every action.",)
    spec = ModelSpec(inputs=_build_input_space(module), act=act)
    can_sample = output.has_distribution or settings.act == "sample"
    return Model(module, spec, str(path), _compute_model_sha256(path, data_files), notes=notes, can_sample=can_sample)


def _build_input_space(module: OnnxModule) -> InputSpace | None:
    shape = module.input.shape
    if not shape or not all(shape):
        return None
    if len(shape) != 3:
        return InputSpace(shape, "vector")
    return InputSpace((shape[2], *shape[:2]) if module.input.is_channels_last else shape, "chw")


def _compute_model_sha256(path: Path, data_files: list[Path]) -> str:
    """Return the file's SHA-256 or, if it has side files, the SHA-256 of all files' concatenated hex digests."""
    digests = [compute_file_sha256(file) for file in (path, *data_files)]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
