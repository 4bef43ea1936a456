"""The handler that prints status messages during a command."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from doorjamb.exceptions import replace_control_characters

PACKAGE_LOGGER = logging.getLogger("doorjamb")


class StatusHandler(logging.Handler):
    """Sanitises each record for all later handlers, and prints it unless another handler does."""

    def __init__(self, sanitize: Callable[[str], str]) -> None:
        super().__init__()
        self._sanitize = sanitize
        self._is_printing = not any(map(_writes_to_console, [*PACKAGE_LOGGER.handlers, *logging.root.handlers]))

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = replace_control_characters(self._sanitize(record.getMessage())), None
        if self._is_printing:
            print(record.msg, file=sys.stderr, flush=True)  # Rich and sweep workers replace `sys.stderr`


@contextmanager
def configure_status(verbose: bool, sanitize: Callable[[str], str] = str) -> Iterator[None]:
    """Print the package's messages to standard error, or suppress them along with progress bars and warnings."""
    handler, previous_level = StatusHandler(sanitize), PACKAGE_LOGGER.level
    PACKAGE_LOGGER.addHandler(handler)
    PACKAGE_LOGGER.setLevel((previous_level or logging.INFO) if verbose else logging.CRITICAL)
    try:
        with nullcontext() if verbose else warnings.catch_warnings(action="ignore"):
            yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(previous_level)


def _writes_to_console(handler: logging.Handler) -> bool:
    return isinstance(handler, StatusHandler) or (
        getattr(handler, "stream", None) in (sys.stderr, sys.stdout) and handler.level <= logging.INFO
    )
