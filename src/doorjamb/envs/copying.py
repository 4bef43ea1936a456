"""Independent copies of an in-memory environment."""

import copy
import dis
import gc
import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import FunctionType, ModuleType

import gymnasium

from doorjamb.envs.recording import list_layers
from doorjamb.exceptions import InputError

CONSTANT_ATTRIBUTES = ("observation_space", "action_space")


def copy_env(env: gymnasium.Env, memo: dict[int, object] | None = None) -> gymnasium.Env:
    """Return a deep copy of `env`. `memo` is that of `copy.deepcopy`."""
    try:
        env_copy = copy.deepcopy(env, memo)
    except Exception as error:
        raise _build_copy_error(f"the environment cannot be copied ({type(error).__name__}: {error})") from error
    # An `EzPickle` is rebuilt from its constructor's arguments, without the attributes that were set later.
    scalars = {key: value for key, value in vars(env.unwrapped).items() if isinstance(value, int | float | str)}
    vars(env_copy.unwrapped).update(scalars)
    return env_copy


def validate_copyable(env: gymnasium.Env) -> None:
    """Raise `InputError` if a copy would not behave as `env` does.

    `deepcopy` shares functions, so one that refers to `env` or to its state reads the original in every copy.
    """
    if isinstance(env.unwrapped, gymnasium.utils.EzPickle) and hasattr(env.unwrapped, "model"):
        raise _build_copy_error("a copy of a MuJoCo environment loses the changes made to its model")
    memo: dict[int, object] = {}
    env_copy, layers = copy_env(env, memo), list_layers(env)
    layer_ids = set(map(id, layers))
    attributes = (value for layer in layers for value in vars(layer).values())
    state_ids = {id(value) for value in attributes if not isinstance(value, gymnasium.Space)} & memo.keys()
    for function in _find_functions(env_copy):
        if str(function.__module__).startswith("gymnasium.") and "render" not in function.__code__.co_names:
            continue  # the closures of Gymnasium's own wrappers read only their configuration
        captured_ids = set(map(id, _find_reachable_objects(_get_captured_values(function))))
        if captured_ids & (layer_ids | state_ids) or layer_ids & set(map(id, _get_global_values(function))):
            raise _build_copy_error(f"in a copy, {function.__qualname__} would still refer to the original environment")


def _find_functions(env: gymnasium.Env) -> set[FunctionType]:
    """Return the functions that `env` holds or defines, and those of the same module that they refer to."""
    methods = [value for layer in list_layers(env) for cls in type(layer).__mro__ for value in vars(cls).values()]
    pending = [*_find_reachable_objects([env]), *(getattr(method, "fget", method) for method in methods)]
    functions: set[FunctionType] = set()
    while pending:
        if isinstance(function := pending.pop(), FunctionType) and function not in functions:
            functions.add(function)
            pending += _get_captured_values(function)
            callees = (value for value in _get_global_values(function) if isinstance(value, FunctionType))
            pending += [callee for callee in callees if callee.__globals__ is function.__globals__]
    return functions


def _find_reachable_objects(roots: list[object]) -> Iterator[object]:
    """Yield `roots` and the data that they refer to, without entering functions, classes or modules."""
    pending, visited = list(roots), {}
    while pending:
        if id(value := pending.pop()) not in visited:
            visited[id(value)] = value
            yield value
            if not isinstance(value, FunctionType | type | ModuleType):
                pending += gc.get_referents(value)


def _find_used_names(function: FunctionType, opname_prefix: str) -> set[object]:
    """Return the names that `function` loads for any other purpose than reading one of `CONSTANT_ATTRIBUTES`."""
    return {
        name
        for load, following in pairwise(dis.get_instructions(function))
        if load.opname.startswith(opname_prefix) and load.opname not in ("LOAD_ATTR", "LOAD_CONST")
        if following.opname != "LOAD_ATTR" or following.argval not in CONSTANT_ATTRIBUTES
        for name in (load.argval if isinstance(load.argval, tuple) else [load.argval])
    }


def _get_captured_values(function: FunctionType) -> list[object]:
    """Return the default arguments and the used closure variables of `function`."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            values += [cell.cell_contents] if name in _find_used_names(function, "LOAD_") else []
    return values


def _get_global_values(function: FunctionType) -> list[object]:
    """Return the used globals of `function`, with each bound method replaced by its instance."""
    values = [function.__globals__.get(str(name)) for name in _find_used_names(function, "LOAD_GLOBAL")]
    return [value.__self__ if inspect.ismethod(value) else value for value in values]


def _build_copy_error(problem: str) -> InputError:
    return InputError(f"env: {problem}. Pass a function that creates the environment instead of an instance.")
