"""The lookup mechanism for attacks, defences, perturbations and model formats."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.user_code import load_function, normalize_method_name, parse_code_path


class Registry[T]:
    """Maps names to implementations, which are imported on first use.

    Parameters
    ----------
    key
        The recipe key that selects an entry, for error messages.
    package
        The package that contains the implementations.
    entries
        For each name, `module:attribute` relative to `package`.
    """

    def __init__(self, key: str, package: str, entries: Mapping[str, str]) -> None:
        self.key, self._package = key, package
        self._entries = {normalize_method_name(name): target for name, target in entries.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return normalize_method_name(name) in self._entries

    def resolve_name(self, name: str) -> T:
        """Return the entry called `name`, or the user's object if `name` is `file.py:function`."""
        if parse_code_path(name):
            user_object: Any = load_function(name)
            return user_object
        if name not in self:
            raise InputError(f"{self.key}: unknown name {name!r}. {format_suggestion(name, self)}")
        return pkgutil.resolve_name(f"{self._package}.{self._entries[normalize_method_name(name)]}")
