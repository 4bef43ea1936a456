"""Removal of credentials and absolute paths from data that users may forward."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

REDACTED = "<redacted>"
MIN_SECRET_LENGTH = 4  # replacing a shorter string inside other text would corrupt that text

_CREDENTIAL_NAME = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|authorization|cookies?|webhook"
    r"|(api|access|account|auth|app|client|private|licen[cs]e|signing|encryption|ssh|subscription)_?keys?"
    r"|(api|access|auth|bearer|refresh|session|hf)_?tokens?)(_|$)"
    r"|(^|_)(pwd|pw|pass|pin|auth|oauth|bearer|creds|jwt|sig|signature|dsn|session_?id)$"
)
_TOKEN_NAME = re.compile(r"(^|_)(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!mask_)token$")
_KEY_NAME = re.compile(r"(^|_)key$")
_IDENTIFIER = re.compile(r"[a-z_]+\d?|.{,3}")  # `observation_key = "image"` is a setting, not a credential
_ENTRY_KEY_SETTINGS = ("trigger.key", "where.key")  # they name an entry of the observation
_LIST_ITEM = "[]"  # stands for the name of an unnamed item
_SHORT_WORD = re.compile(r"[a-z]{,8}")
_CREDENTIAL_VALUE = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)"
    r"|(?<![\w-])(?:sk-|sk_live_|sk_test_|hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza)(?=[\w-]*[A-Z\d])[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z\d]{16}\b"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=\b[Bb]earer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^\s/:@]*:[^\s/]+(?=@)|(?<=://)[\w-]{16,}(?=@)"
)
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,64})=(?=([^\s&;,'\"]+))")  # query strings, connection strings and flags
_ABSOLUTE_PATH = re.compile(r"(?<![^\s'\"(\[=,])/[^\s'\"()\[\],;:]+")


class Redactor:
    """Removes the credentials that are found in `settings` from any data, and shortens absolute paths."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        secrets = {secret for secret in _find_secrets(settings) if len(secret) >= MIN_SECRET_LENGTH}
        self._secrets = sorted(secrets, key=len, reverse=True)
        # `auth = "none"` must not change the value of every other setting that is "none".
        self._distinctive_secrets = [secret for secret in self._secrets if not _SHORT_WORD.fullmatch(secret)]

    def redact_credentials(self, text: str) -> str:
        return _replace_secrets(text, self._secrets)

    def redact_message(self, text: str) -> str:
        return shorten_paths(self.redact_credentials(text))

    def redact_value[T](self, value: T) -> T:
        """Return a copy of a string, container or pydantic model without credentials or absolute paths."""
        return self._redact_nested(value)

    def _redact_nested(self, value: Any, name: str = "") -> Any:
        match value:
            case str():
                return shorten_paths(_replace_secrets(value, self._distinctive_secrets))
            case BaseModel():
                copy = value.model_copy()
                vars(copy).update({name: self._redact_nested(field) for name, field in vars(value).items()})
                return copy
            case dict():
                return {key: self._redact_nested(item, str(key)) for key, item in _redact_table(value, name).items()}
            case list() | tuple():
                return type(value)(map(self._redact_nested, value))
        return value


def redact_settings(value: Any, name: str = "") -> Any:
    """Return a copy of nested settings in which each credential is `REDACTED`. Paths are unchanged."""
    if is_credential(name, value):
        return REDACTED
    if isinstance(value, dict):
        return _redact_table(value, name)
    if isinstance(value, list | tuple):
        return type(value)(redact_settings(item, key) for key, item in _name_items(value, name))
    return redact_text(value) if isinstance(value, str) else value


def _redact_table(table: dict[Any, Any], name: str) -> dict[Any, Any]:
    return {key: redact_settings(item, _qualify_name(name, key)) for key, item in table.items()}


def _qualify_name(table_name: str, key: object) -> str:
    """Return `key`, with the name of its table where that shows that it is no credential."""
    return dotted if (dotted := f"{table_name}.{key}") in _ENTRY_KEY_SETTINGS else str(key)


def redact_text(text: str) -> str:
    """Replace the substrings that have the form of a credential, such as the password in a URL."""
    for start, end in sorted(_find_credential_spans(text), reverse=True):
        text = text[:start] + REDACTED + text[end:]
    return text


def is_credential(name: str, value: object) -> bool:
    """Return whether the setting `name`, which may be a dotted key, holds a credential."""
    if value is None or isinstance(value, bool | float) or value == "VALUE":  # usage messages say KEY=VALUE
        return False
    if name.endswith(_ENTRY_KEY_SETTINGS):
        return False
    words = re.sub(r"[^a-z\d]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if isinstance(value, int):  # `secret_room = 2` is a setting
        return abs(value) >= 10 ** (MIN_SECRET_LENGTH - 1) and bool(_CREDENTIAL_NAME.search(words))
    if _CREDENTIAL_NAME.search(words):
        return True
    return isinstance(value, str) and bool(
        _TOKEN_NAME.search(words) or (_KEY_NAME.search(words) and not _IDENTIFIER.fullmatch(value))
    )


def shorten_path(path: str | Path) -> str:
    """Return an absolute `path` relative to the working directory if it is inside it, and otherwise its name."""
    if not (parsed := Path(path)).is_absolute():
        return str(path)
    working_directory = Path.cwd()
    is_inside = parsed.is_relative_to(working_directory) and working_directory != working_directory.parent
    return str(parsed.relative_to(working_directory)) if is_inside else parsed.name


def shorten_paths(text: str) -> str:
    """Apply `shorten_path` to each local path in `text`. A ROS topic or a URL path is not a local path."""
    if _is_local_path(text) and os.path.exists(os.path.dirname(text)):  # noqa: PTH110, PTH120 (they never raise)
        return shorten_path(text)  # it may contain spaces
    if (working_directory := Path.cwd()) != working_directory.parent:
        text = re.sub(rf"(?<![\w./-]){re.escape(f'{working_directory}{os.sep}')}", "", text)
    return _ABSOLUTE_PATH.sub(lambda match: shorten_path(match[0]) if _is_local_path(match[0]) else match[0], text)


def _replace_secrets(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        is_short = len(secret) <= 8  # it can occur by chance inside a longer word or number
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" if is_short else re.escape(secret), REDACTED, text)
    return redact_text(text)


def _is_local_path(text: str) -> bool:
    if not os.path.isabs(text):  # noqa: PTH117 (most strings are not paths, and this is faster)
        return False
    parts = Path(text).parts
    return len(parts) > 2 and os.path.exists(Path(*parts[:2]))  # noqa: PTH110 (it never raises)


def _find_credential_spans(text: str) -> list[tuple[int, int]]:
    """Return non-overlapping (start, end) offsets."""
    spans = [match.span() for match in _CREDENTIAL_VALUE.finditer(text)]
    spans += [match.span(2) for match in _ASSIGNMENT.finditer(text) if is_credential(match[1], match[2])]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _name_items(items: list | tuple, list_name: str) -> Iterator[tuple[str, Any]]:
    """Name each item after the preceding flag, as in `["--token", "abc"]`, or after its key in a list of pairs."""
    is_pair = list_name == _LIST_ITEM and len(items) == 2  # `classes = ["pass", "fail"]` is not a pair
    for previous, item in zip([None, *items], items, strict=False):
        is_name = isinstance(previous, str) and (is_pair or previous.startswith("-")) and "=" not in previous
        yield (str(previous) if is_name else _LIST_ITEM), item


def _find_secrets(value: Any, name: str = "", inside_credential: bool = False) -> Iterator[str]:
    inside_credential = inside_credential or is_credential(name, value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_secrets(item, _qualify_name(name, key), inside_credential)
    elif isinstance(value, list | tuple):
        for key, item in _name_items(value, name):
            yield from _find_secrets(item, key, inside_credential)
    elif isinstance(value, str):
        if inside_credential:
            yield from {value, repr(value)[1:-1]}
        for start, end in _find_credential_spans(value):
            yield from {value[start:end], value[start:end].rpartition(":")[2]}  # also the password of `user:password`
