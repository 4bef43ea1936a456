"""The unit of work that a sweep sends to a worker."""

from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from doorjamb.commands.context import open_command
from doorjamb.commands.run import run
from doorjamb.commands.run_stages import RunStages
from doorjamb.config.recipe import Recipe
from doorjamb.exceptions import InputError, RunError
from doorjamb.storage.output_directory import LOCK_FILE
from doorjamb.utils.files import write_atomically

LOG_FILE = "log.txt"
TRAINED_MARKER_FILE = "trained"  # written last by a shared training


@dataclass
class WorkItem:
    """A complete run or, if `is_shared`, only a training whose checkpoint other items depend on."""

    title: str
    recipe: Recipe
    directory: Path  # absolute
    is_shared: bool = False
    dependencies: dict[str, Path] = field(default_factory=dict)  # by checkpoint name, the directory that produces it


class WorkerPool(Protocol):
    capacity: int  # the default number of concurrent items

    def execute_item(self, item: WorkItem) -> str | None:
        """Block until a worker has finished `item`, and return its error message, if any. Thread-safe."""

    def close(self) -> None: ...


def execute_work_item(item: WorkItem) -> str | None:
    """Execute `item` in this process, with its output appended to its log. Return the error message, if any."""
    try:
        with (item.directory / LOG_FILE).open("a", 1, "utf-8") as log, redirect_stderr(log), redirect_stdout(log):
            if item.is_shared:
                _train_shared_stage(item)
            else:
                run(item.recipe, out=item.directory)
    except (InputError, RunError) as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _train_shared_stage(item: WorkItem) -> None:
    with open_command(item.recipe), FileLock(item.directory / LOCK_FILE, timeout=0), RunStages(item.recipe) as stages:
        stages.train_model(item.directory, stages.build_first_setup())
        write_atomically(item.directory / TRAINED_MARKER_FILE, "")
