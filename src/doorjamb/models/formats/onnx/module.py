"""An ONNX graph as a module from one batch of inputs to one batch of outputs."""

import torch
from torch import Tensor, nn

from doorjamb.models.formats.onnx.fixed_batch import (
    build_batch_overrides,
    compare_batch_functions,
    run_in_fixed_batches,
)
from doorjamb.models.formats.onnx.graph import Graph
from doorjamb.models.formats.onnx.inputs import TO_CHANNELS_LAST, select_input
from doorjamb.models.formats.onnx.interpreter import GraphInterpreter


class OnnxModule(nn.Module):
    """Runs a graph that has one output, at any batch size. Images are channels-first by default."""

    def __init__(self, graph: Graph, original_output_names: list[str]) -> None:
        super().__init__()
        self.interpreter = GraphInterpreter(graph)
        self.input = select_input(graph)
        self.original_output_names = original_output_names
        self.output_op_type = getattr(graph.producers.get(graph.outputs[0]), "op_type", None)
        self.input_permutation = TO_CHANNELS_LAST if self.input.is_channels_last else None
        self.input_scale = 1
        self.output_transform: nn.Module = nn.Identity()
        self.template = b""  # the serialised `ModelProto` without the data of its weights
        fixed_batch_size = self.input.fixed_batch_size
        self.has_dynamic_batch = not fixed_batch_size or compare_batch_functions(
            self.run_graph, self.input.shape, fixed_batch_size
        )

    def forward(self, inputs: Tensor) -> Tensor:
        if self.input_permutation:
            inputs = inputs.permute(self.input_permutation)
        if self.input_scale != 1:
            inputs = inputs * self.input_scale
        if self.has_dynamic_batch:
            outputs = self.run_graph(inputs)
        else:
            outputs = run_in_fixed_batches(self.run_graph, inputs, self.input.fixed_batch_size)
        return self.output_transform(outputs.float() if outputs.dtype == torch.float64 else outputs)

    def run_graph(self, inputs: Tensor) -> Tensor:
        """Run the graph once, on `inputs` in its own layout and range, with every action allowed."""
        batch_size, dtype = inputs.shape[0], self.input.dtype
        if inputs.dtype != dtype:
            inputs = (inputs.round() if inputs.is_floating_point() and not dtype.is_floating_point else inputs).to(
                dtype
            )
        graph_inputs = {self.input.name: inputs} | {
            name: torch.ones(batch_size, *mask.shape[1:], dtype=mask.dtype, device=inputs.device)
            for name, mask in self.input.action_masks.items()
        }
        fixed_batch_size = self.input.fixed_batch_size
        overrides = build_batch_overrides(fixed_batch_size, batch_size) if fixed_batch_size else None
        return self.interpreter(graph_inputs, overrides)[0]


def find_onnx_module(module: nn.Module) -> OnnxModule | None:
    """Return the `OnnxModule` that `module` is or wraps."""
    return next((child for child in module.modules() if isinstance(child, OnnxModule)), None)
