"""Importing a user's file and its neighbouring modules without leaving them in the host's import state.

Neighbours are imported under their real names, so that `pickle` and `importlib` find them. Two directories can
define the same name, so each import statement in user code first puts its own directory's modules in `sys.modules`.
"""

import builtins
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class CodeDirectory:
    """A meta path finder for the modules of one directory."""

    def __init__(self, root: Path) -> None:
        self.search_paths = [str(root)]  # followed by the entries that its code adds to `sys.path`
        self.inactive_modules: dict[str, ModuleType] = {}
        self.builtins = vars(builtins) | {"__import__": self._import_module}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not _scope or _scope.owners.get(name.partition(".")[0]) is not self:
            return None
        spec = PathFinder.find_spec(name, path or self.search_paths)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = UncachedLoader(name, spec.loader.path, self)
        elif spec and spec.submodule_search_locations:  # a namespace package would follow `sys.path`
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def list_module_names(self) -> set[str]:
        """Return the top-level names that the directory defines, except those of installed libraries."""
        names = set()
        for directory in self.search_paths:
            sys.path_importer_cache.pop(directory, None)  # its listing may be stale
            with suppress(OSError):
                names |= {entry.name.removesuffix(".py") for entry in os.scandir(directory)}
        return {name for name in names if name.isidentifier() and self._has_precedence(name)}

    def _has_precedence(self, name: str) -> bool:
        if name in sys.stdlib_module_names or name in ("doorjamb", "__main__", "__init__", "__pycache__"):
            return False
        if not (spec := PathFinder.find_spec(name, self.search_paths)):
            return False
        assert _scope
        if host_module := _scope.get_host_module(name):
            location = getattr(host_module, "__file__", None) or next(iter(getattr(host_module, "__path__", ())), "")
            is_same_file = os.path.realpath(location) == os.path.realpath(spec.origin or "")
            return bool(spec.origin) and not is_same_file and not location.startswith(LIBRARY_DIRECTORIES)
        host_spec = PathFinder.find_spec(name, _scope.host_paths)
        if not host_spec or not host_spec.origin:
            return bool(spec.origin) or not host_spec
        return bool(spec.origin) and not host_spec.origin.startswith(LIBRARY_DIRECTORIES)

    def _import_module(self, *args: Any, **kwargs: Any) -> ModuleType:
        with isolate_user_modules() as scope:  # the module that `doorjamb.load` returns outlives the call
            scope.activate_directory(self)
            try:
                return builtins.__import__(*args, **kwargs)
            finally:
                scope.ignore_added_paths()


class UncachedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, directory: CodeDirectory) -> None:
        super().__init__(name, path)
        self._directory = directory

    def get_code(self, fullname: str) -> CodeType:
        """Ignore bytecode files, which miss an edit within one second and can differ from the supplied source."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._directory.builtins
        super().exec_module(module)


class ImportScope:
    """The changes that user code has made to the import state since the outermost `isolate_user_modules`."""

    def __init__(self) -> None:
        self.host_paths = list(sys.path)
        self.directories: dict[Path, CodeDirectory] = {}
        self.owners: dict[str, CodeDirectory | None] = {}  # by top-level name; None is the host
        self._host_modules: dict[str, ModuleType] = {}
        self._known_paths = list(sys.path)
        self._active_directory: CodeDirectory | None = None

    def get_host_module(self, name: str) -> ModuleType | None:
        return self._host_modules.get(name) if self.owners.get(name) else sys.modules.get(name)

    def ignore_added_paths(self) -> None:
        """Attribute the latest changes of `sys.path` to a library, not to the active directory."""
        self._known_paths = list(sys.path)

    def activate_directory(self, directory: CodeDirectory) -> None:
        if directory is self._active_directory and sys.path == self._known_paths:
            return
        if self._active_directory:
            self._active_directory.search_paths += [
                os.path.abspath(path)  # noqa: PTH100
                for path in sys.path
                if path not in self._known_paths
            ]
        self._active_directory = directory
        if directory not in sys.meta_path:
            sys.meta_path.insert(0, directory)
        sys.path += [path for path in directory.search_paths if path not in sys.path]  # for subprocesses
        self.ignore_added_paths()
        for name in directory.list_module_names():
            self.assign_name(name, directory)

    def assign_name(self, name: str, owner: CodeDirectory | None) -> None:
        """Replace the package `name` and its submodules in `sys.modules` with those of `owner`."""
        if (previous_owner := self.owners.get(name)) is not owner:
            _move_package(name, sys.modules, previous_owner.inactive_modules if previous_owner else self._host_modules)
            _move_package(name, owner.inactive_modules if owner else self._host_modules, sys.modules)
            self.owners[name] = owner

    def restore_host_state(self) -> None:
        for name in self.owners:
            self.assign_name(name, None)
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, CodeDirectory)]
        sys.path[:] = self.host_paths


_scope: ImportScope | None = None
_scope_depth = 0
_scope_lock = threading.Lock()


@contextmanager
def isolate_user_modules() -> Iterator[ImportScope]:
    """Keep users' modules importable until the outermost block ends, then restore `sys.path` and `sys.modules`."""
    global _scope, _scope_depth
    with _scope_lock:
        scope = _scope = _scope or ImportScope()
        _scope_depth += 1
    try:
        yield scope
    finally:
        with _scope_lock:
            _scope_depth -= 1
            if not _scope_depth:
                scope.restore_host_state()
                _scope = None


def import_user_file(path: Path) -> ModuleType:
    """Execute the file at the resolved `path`, once for each outermost `isolate_user_modules` block."""
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    with isolate_user_modules() as scope:
        directory = scope.directories.setdefault(path.parent, CodeDirectory(path.parent))
        scope.activate_directory(directory)
        scope.assign_name(name, directory)
        if name not in sys.modules:
            loader = UncachedLoader(name, str(path), directory)
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
            scope.activate_directory(directory)  # registers the paths that the file has added
        return sys.modules[name]


def _move_package(package: str, source: dict[str, ModuleType], destination: dict[str, ModuleType]) -> None:
    if package in source:
        for name in [name for name in list(source) if name.partition(".")[0] == package]:
            destination[name] = source.pop(name)
