"""Progress reporting: a bar if standard error is a terminal, and log messages otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 10

logger = logging.getLogger(__name__)


@contextmanager
def track_fraction(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction."""
    with track_progress(title, 100) as report_progress:
        yield lambda fraction: report_progress(min(99, int(100 * fraction)), "")


@contextmanager
def track_progress(title: str, total: int, initial: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield a callback that takes the completed count and a description."""
    if logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        title_column, *text_columns = (
            TextColumn(template, markup=False)
            for template in (title, "{task.completed:,}/{task.total:,}", "{task.description}")
        )
        columns = title_column, BarColumn(20), *text_columns, TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task_id = progress.add_task("", total=total, completed=initial)
            yield lambda completed, description: progress.update(task_id, completed=completed, description=description)
        return
    start_time = last_log_time = time.monotonic()

    def log_progress(completed: int, description: str) -> None:
        nonlocal last_log_time
        now = time.monotonic()
        if completed > initial and (completed == total or now - last_log_time >= LOG_INTERVAL_SECONDS):
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / (completed - initial)))
            logger.info("%s", f"{title} {completed:,}/{total:,}  {description}  {remaining} left")
            last_log_time = now

    yield log_progress
