import sys
from pathlib import Path
from types import ModuleType

import pytest
from helpers import write_files

from doorjamb.utils.user_code import load_function
from doorjamb.utils.user_modules import isolate_user_modules

LAYOUTS = {
    "module": ("import layers", {"layers.py": "VALUE = {}"}),
    "package": ("import layers", {"layers/__init__.py": "from .core import VALUE", "layers/core.py": "VALUE = {}"}),
    "namespace": ("import layers.core as layers", {"layers/core.py": "VALUE = {}"}),
    "indirect": ("import layers", {"layers.py": "from constants import VALUE", "constants.py": "VALUE = {}"}),
    "importlib": ("import importlib; layers = importlib.import_module('layers')", {"layers.py": "VALUE = {}"}),
    "added path": (
        "import os, sys; sys.path.insert(0, os.path.dirname(__file__) + '/lib'); import layers",
        {"lib/layers.py": "VALUE = {}"},
    ),
}


def load_supplier(directory, value, layout="module", lazy=False):
    statement, neighbours = LAYOUTS[layout]
    code = f"def get_value():\n {statement}\n" if lazy else f"{statement}\ndef get_value():\n"
    write_files(directory, {name: text.format(value) for name, text in neighbours.items()})
    write_files(directory, {"net.py": code + " return layers.VALUE"})
    return load_function(f"{directory}/net.py:get_value")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_suppliers_import_their_own_neighbours(layout, lazy):
    expected_state = list(sys.path), list(sys.meta_path), set(sys.modules)
    with isolate_user_modules():
        functions = [load_supplier(name, value, layout, lazy) for name, value in (("a", 1), ("b", 2))]
        assert [function() for function in functions * 2] == [1, 2, 1, 2]
    with isolate_user_modules():
        assert load_supplier("a", 3, layout, lazy)() == 3
    assert (sys.path, sys.meta_path, set(sys.modules)) == expected_state
    assert not list(Path().rglob("__pycache__"))


def test_module_of_host_is_hidden_and_restored(monkeypatch):
    host_module = ModuleType("layers")
    monkeypatch.setitem(sys.modules, "layers", host_module)
    assert load_supplier("a", 1)() == 1
    assert sys.modules["layers"] is host_module


def test_neighbour_does_not_shadow_library():
    code = "import numpy, colorsys\ndef get_modules(): return numpy, colorsys"
    write_files("a", {"net.py": code, "numpy.py": "raise ValueError", "colorsys.py": "raise ValueError"})
    assert all(Path.cwd() not in Path(module.__file__).parents for module in load_function("a/net.py:get_modules")())


def test_user_code_can_pickle_its_classes():
    code = """
import dataclasses, pickle, layers
@dataclasses.dataclass
class Network:
    layer: object
def copy_network():
    return pickle.loads(pickle.dumps(Network(layers.Layer()))).layer.VALUE
"""
    with isolate_user_modules():
        for value in (1, 2):
            write_files(f"s{value}", {"net.py": code, "layers.py": f"class Layer: VALUE = {value}"})
        functions = [load_function(f"s{value}/net.py:copy_network") for value in (1, 2)]
        assert [function() for function in functions] == [1, 2]
