"""A pickle parser that builds only inert data: it imports nothing and calls nothing that the pickle names."""

import io
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_OPCODE_COUNT = 2**21
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_CONTAINER_TYPES = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_TUPLE": tuple}
_LITERAL_OPCODE = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")


@dataclass(eq=False, repr=False)
class PickledObject:
    """A reference to the global `name`, or a call of it that was recorded instead of executed."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # for subclasses of dict
    elements: list[Any] = field(default_factory=list)  # for sequences such as deque

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


def parse_pickle(source: bytes | io.BytesIO) -> Any:
    """Parse one pickle from `source` into built-in values and `PickledObject`s. Raise `ValueError` if it is invalid."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(source)):
            if count > MAX_OPCODE_COUNT:
                raise ValueError(f"the pickle has more than the limit of {MAX_OPCODE_COUNT} opcodes")
            if opcode.name == "MARK":
                marks.append(len(stack))
            elif opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif opcode.name.endswith("GET"):
                stack.append(memo[argument])  # type: ignore[index]
            elif opcode.name not in ("PROTO", "FRAME", "STOP"):
                start = len(stack) - len(opcode.stack_before)
                if pickletools.markobject in opcode.stack_before:
                    start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
                stack[start:] = _execute_opcode(opcode.name, argument, stack[start:])
        return stack.pop()
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"invalid pickle ({type(error).__name__})") from error


def _execute_opcode(name: str, argument: Any, operands: list[Any]) -> list[Any]:
    """Return the values that replace `operands` on the stack."""
    if name in _CONSTANTS:
        return [_CONSTANTS[name]]
    if name in _CONTAINER_TYPES:
        return [_CONTAINER_TYPES[name]()]
    if _LITERAL_OPCODE.fullmatch(name):
        return [argument]
    match name, operands:
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET", _:
            return [tuple(operands)]
        case "GLOBAL", _:
            return [PickledObject(argument.replace(" ", "."))]
        case "STACK_GLOBAL", [str(module), str(attribute)]:
            return [PickledObject(f"{module:.200}.{attribute:.200}")]
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [PickledObject() as function, tuple(args), *_]:
            return [PickledObject(function.name, args)]
        case "BINPERSID", [tuple(args)]:
            return [PickledObject("persistent_id", args)]
        case "BUILD", [PickledObject() as target, state]:
            target.state = state
        case "APPEND" | "APPENDS" | "ADDITEMS", [target, *values]:
            (target.elements if isinstance(target, PickledObject) else target).extend(values)
        case "SETITEM" | "SETITEMS", [target, *values]:
            # Hashing a nested tuple can take exponential time or overflow the C stack, so only scalar keys are kept.
            pairs = zip(values[::2], values[1::2], strict=True)
            get_items(target).update((key, value) for key, value in pairs if isinstance(key, str | int))
        case "READONLY_BUFFER", _:
            pass
        case "POP" | "POP_MARK", _:
            return []
        case _:
            raise ValueError(f"unsupported or invalid pickle opcode {name}")
    return operands[:1]


def get_items(mapping: Any) -> dict[Any, Any]:
    """Return the items of a parsed dict or instance of a dict subclass."""
    return mapping.items if isinstance(mapping, PickledObject) else mapping


def decode_dtype(value: Any) -> np.dtype:
    """Convert a parsed numeric NumPy dtype."""
    match value:
        case PickledObject(args=[str(code), *_], state=[_, "<" | ">" | "|" | "=" as byte_order, *_]):
            if re.fullmatch(r"[biuf][1248]", code):
                return np.dtype(byte_order + code)
    raise ValueError("expected a numeric NumPy dtype")


def decode_array(value: Any) -> np.ndarray:
    """Convert a parsed number, NumPy scalar or NumPy array."""
    shape: Any
    order: Any
    axes: Any = None
    match value:
        case int() | float():
            return np.array(value)
        case PickledObject(short_name="scalar", args=[dtype, content]):
            shape, order = (), "C"
        case PickledObject(short_name="_frombuffer", args=[content, dtype, tuple() as shape, "C" | "F" as order, *_]):
            pass
        case PickledObject(short_name="_frombuffer", args=[content, dtype, tuple() as shape, "K", tuple() as axes]):
            order = "C"
        case PickledObject(short_name="_reconstruct", state=[_, tuple() as shape, dtype, is_fortran, content]):
            order = "F" if is_fortran else "C"
        case _:
            raise ValueError("expected a NumPy array")
    array = np.frombuffer(content, decode_dtype(dtype)).reshape(shape, order=order)
    array = array if axes is None else array.transpose(axes)
    return array.astype(array.dtype.newbyteorder("="))
