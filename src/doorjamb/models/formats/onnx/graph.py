"""An ONNX graph as plain data, with the dependency queries that the other modules need."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

_SHAPE_READERS = ("RandomNormalLike", "Shape", "Size")


@dataclass(frozen=True)
class Node:
    op_type: str  # prefixed with the domain, unless that is the standard one
    inputs: list[str]  # "" stands for an omitted optional input
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    # The branches of If are inlined: a node runs only if each (predicate name, required value) holds.
    conditions: tuple[tuple[str, bool], ...] = ()

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose elements affect the outputs, as opposed to only their shape or dtype."""
        if self.op_type in _SHAPE_READERS:
            return []
        return self.inputs[:1] if self.op_type == "CastLike" else self.inputs


@dataclass(frozen=True)
class GraphInput:
    dtype: torch.dtype | None  # None if unsupported
    shape: tuple[int, ...]  # 0 stands for a dynamic size


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # in topological order
    inputs: dict[str, GraphInput]
    outputs: list[str]
    constants: dict[str, np.ndarray]  # initializers and the values of Constant nodes
    tensor_sources: dict[str, Literal["initializer", "node"]]  # of the constants that can be written back
    opset: int

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def find_consumers(self, name: str) -> list[Node]:
        return [node for node in self.nodes if name in node.data_inputs]

    def find_dependents(self, names: Iterable[str]) -> set[str]:
        """Return `names` and the names of all values that are computed from their elements."""
        dependents = set(names)
        for node in self.nodes:
            if not dependents.isdisjoint(node.data_inputs):
                dependents.update(filter(None, node.outputs))
        return dependents

    def extract_subgraph(self, outputs: list[str]) -> Graph:
        """Return the part of the graph that computes `outputs`, with unused node outputs renamed to ""."""
        required_names, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not required_names.isdisjoint(node.outputs):
                used_outputs = [name if name in required_names else "" for name in node.outputs]
                nodes.append(dataclasses.replace(node, outputs=used_outputs))
                required_names.update(filter(None, node.inputs), (name for name, _ in node.conditions))
        return dataclasses.replace(
            self,
            nodes=nodes[::-1],
            inputs={name: value for name, value in self.inputs.items() if name in required_names},
            outputs=outputs,
            constants={name: value for name, value in self.constants.items() if name in required_names},
        )
