"""ONNX operators as functions: inputs are positional parameters, and attributes are keyword parameters.

A signature lists every attribute that the function handles, so a node with any other attribute is refused.
"""

from doorjamb.models.formats.onnx.operators import elementwise, indexing, layers, reductions, resize, shapes, windows
from doorjamb.models.formats.onnx.operators.values import Operator

TENSOR_OPERATORS: dict[str, Operator] = {
    op_type: function
    for module in (elementwise, indexing, layers, reductions, resize, shapes, windows)
    for op_type, function in module.OPERATORS.items()
}
# Used instead when every argument is an array, so that shape arithmetic stays outside the traced computation.
ARRAY_OPERATORS: dict[str, Operator] = {
    op_type: function
    for module in (elementwise, indexing, reductions, shapes)
    for op_type, function in module.ARRAY_OPERATORS.items()
}
MULTI_OUTPUT_OPERATORS = frozenset({"Split", "TopK"})
# Inputs with these names are passed as Python numbers or lists, as they are in the opsets where they are attributes.
STATIC_PARAMETERS = frozenset(
    """
    axes axis depth ends k pads predicate ratio repeats roi scales shape sizes split starts steps training_mode value
    """.split()  # noqa: SIM905
)
# (operator, first opset of the current definition) -> the earlier definition
_EARLIER_DEFINITIONS: dict[tuple[str, int], Operator] = {
    ("LogSoftmax", 13): lambda x, *, axis=1: shapes.flatten_axes(x, axis=axis).log_softmax(1).reshape(x.shape),
    ("Softmax", 13): lambda x, *, axis=1: shapes.flatten_axes(x, axis=axis).softmax(1).reshape(x.shape),
    ("Resize", 11): resize.upsample_tensor,
}


def get_operators(opset: int) -> dict[str, Operator]:
    """Return the tensor operators as `opset` defines them."""
    return TENSOR_OPERATORS | {name: function for (name, end), function in _EARLIER_DEFINITIONS.items() if opset < end}
