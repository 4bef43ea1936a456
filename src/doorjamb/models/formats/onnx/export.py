"""Export of any model to ONNX."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from doorjamb.exceptions import InputError, RunError, build_missing_extra_error
from doorjamb.models.formats.onnx.loading import ACT_METADATA_KEY
from doorjamb.models.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT_NAME, OUTPUT_NAME = "input", "output"
RELATIVE_TOLERANCE = 1e-3  # of the largest output in a row, or of 1 if that is larger


def export_onnx(model: Model, path: Path) -> float:
    """Write a model as an ONNX graph with a dynamic batch axis, after checking it with onnxruntime.

    The graph maps the float32 tensor "input" (images in 0..1 for a classifier, observations for a policy) to "output"
    (logits, Q-values or action means). Any normalisation of the inputs is part of the graph.

    Parameters
    ----------
    model
        A model whose `spec.inputs` is known.
    path
        The file to write. Nothing is written if the check fails.

    Returns
    -------
    float
        The largest absolute difference between the outputs of onnxruntime and of the model, on random inputs.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise build_missing_extra_error("onnx", "Export to ONNX")
    from doorjamb.models.formats.onnx.writing import write_proto

    if model.spec.inputs is None:
        raise InputError(f"{model.name} does not record the shape of its inputs; give --env, or model.size.")
    module = copy.deepcopy(model.module).cpu().eval()
    inputs = torch.rand(5, *model.spec.inputs.shape, generator=torch.Generator().manual_seed(0))
    if not model.spec.inputs.is_image:
        inputs = 4 * inputs - 2
    elif model.spec.kind == "policy":
        inputs = (inputs * model.spec.inputs.white).round() if model.spec.inputs.white > 1 else inputs
    proto = _convert_module(module, inputs[:3], model.name)
    if model.spec.act:
        proto.metadata_props.add(key=ACT_METADATA_KEY, value=model.spec.act)
    with tempfile.TemporaryDirectory() as directory:
        write_proto(copy.deepcopy(proto), temporary_path := Path(directory, path.name))
        max_difference = _compare_with_onnxruntime(temporary_path, module, inputs, model.name)
    write_proto(proto, path)
    return max_difference


def _convert_module(module: nn.Module, example_inputs: Tensor, name: str) -> ModelProto:
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                module,
                (example_inputs.clone(),),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be exported to ONNX: {reason}") from error
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    for message in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        message.ClearField("metadata_props")  # stack traces, with absolute paths and lines of source code
    return proto


@torch.no_grad()
def _compare_with_onnxruntime(path: Path, module: nn.Module, inputs: Tensor, name: str) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    max_difference = 0.0
    for batch in (inputs[:1], inputs):
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            actual = torch.tensor(session.run(None, {INPUT_NAME: batch.numpy()})[0])
        except Exception as error:
            raise RunError(
                f"onnxruntime cannot run the export of {name} at batch size {len(batch)}: {error}"
            ) from error
        expected = module(batch.clone())
        tolerance = RELATIVE_TOLERANCE * expected.abs().amax(1, keepdim=True).clamp(min=1)
        if actual.shape != expected.shape or not ((actual - expected).abs() <= tolerance).all():
            raise RunError(f"In onnxruntime, the export of {name} differs from the model at batch size {len(batch)}.")
        max_difference = max(max_difference, (actual - expected).abs().max().item())
    return max_difference


@contextmanager
def _silence_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
