"""The exceptions that the command line prints as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 20


class InputError(ValueError):
    """A key, file or argument is invalid. The command line exits with 2."""


class RunError(RuntimeError):
    """The input was valid, but the computation failed. The command line exits with 1."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the choices."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := get_close_matches(name.lower(), choices_by_lowercase, n=1):
        return f"Did you mean {choices_by_lowercase[matches[0]]!r}?"
    listed = list(choices_by_lowercase.values())
    return f"Choose from {', '.join(listed[:MAX_LISTED_CHOICES])}{', ...' if len(listed) > MAX_LISTED_CHOICES else '.'}"


def replace_control_characters(text: str) -> str:
    """Prevent names from untrusted files from injecting terminal escape sequences."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


def build_missing_extra_error(extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs the extra {extra!r}. In the doorjamb repository, run: "
        f'uv tool install --python 3.14 ".[{extra}]" (or pip install ".[{extra}]" in a virtual environment).'
    )
