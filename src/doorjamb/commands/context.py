"""The set-up and clean-up that all commands share. Importing this module does not import PyTorch."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from doorjamb.config.recipe import Recipe
from doorjamb.core.results.base import Result
from doorjamb.exceptions import InputError, RunError
from doorjamb.storage.output_directory import OutputDirectory
from doorjamb.utils.files import compute_file_sha256, expand_user_path
from doorjamb.utils.redaction import Redactor
from doorjamb.utils.status import configure_status
from doorjamb.utils.user_code import compute_code_digest, format_user_frame, parse_code_path

if TYPE_CHECKING:
    from doorjamb.envs.factory import InMemoryEnv
    from doorjamb.models.loading import ModelSource
    from doorjamb.models.model import Model
    from doorjamb.tasks.base import Task


class CommandContext:
    """One call of a command. Create it with `open_command`, which releases its resources at the end."""

    def __init__(self, recipe: Recipe, resources: ExitStack) -> None:
        self.recipe, self.resources = recipe, resources
        self.redactor = Redactor(recipe.model_dump())
        self.result_digests: dict[str, str] = {}  # added to `Result.input_digests`; they do not select the directory
        self._start_time = time.perf_counter()
        self._sources: dict[str, str] = {}
        self._input_digests: dict[str, str | None] = {}
        self._input_paths: list[Path] = []

    def load_model(self, source: ModelSource) -> Model:
        """Load the model under test, and record it as an input."""
        from doorjamb.models.loading import MODEL_FILE, load_model

        model = load_model(source, self.recipe.model)
        self._sources["model"] = model.name
        if isinstance(source, str | Path):
            if code_path := parse_code_path(source):
                self.result_digests["model"] = compute_code_digest(code_path)
            path = code_path or expand_user_path(source)
            self._input_paths.append(path / MODEL_FILE if path.is_dir() else path)
        else:
            self._input_digests["model"] = None
        return model

    def open_task(self, model: Model, env: str | InMemoryEnv | None, *, training: bool = False) -> Task:
        """Create the recipe's task, which is closed with the context. An in-memory `env` replaces `task.env`."""
        from doorjamb.tasks.factory import create_task

        task = create_task(self.recipe, model, None if isinstance(env, str) else env, training=training)
        self.resources.enter_context(task)
        self._input_digests["task"] = task.digest
        return task

    def record_input(self, name: str, value: object) -> None:
        """Record a further input: a `Path`, or an in-memory object. Strings are in the recipe and are ignored."""
        if isinstance(value, Path):
            self._input_paths.append(value)
            self._input_digests[name] = compute_file_sha256(value) if value.is_file() else ""
            self._sources[name] = str(value)
        elif not isinstance(value, str | None):
            self._input_digests[name] = None

    def open_output[R: Result](
        self,
        result_type: type[R],
        out: str | Path | None,
        outputs: Iterable[str] = (),
        *,
        input_paths: Iterable[Path] = (),
        sources: Mapping[str, str] | None = None,
    ) -> OutputDirectory[R]:
        """Lock the output directory until the context ends, and delete the outputs of an earlier identical command.

        `outputs` names the files that the command may write besides its result and report. No recorded input and
        none of `input_paths` is replaced. `sources` identifies further inputs, to distinguish one call from another.
        """
        name = f"{result_type.model_fields['verb'].default}-{Path(self._sources.get('model', '')).stem}"
        all_sources = self._sources | dict(sources or {})
        output = OutputDirectory(result_type, name, self.recipe, self._input_digests, out, all_sources)
        self.resources.enter_context(output.acquire_directory(outputs, [*self._input_paths, *input_paths]))
        return output

    def save_result[R: Result](self, output: OutputDirectory[R], result: R, render_page: Callable[[R], str]) -> R:
        """Redact, summarise, render and save `result`. Return the redacted copy."""
        from doorjamb.reports.findings import summarize_result

        result = self.redactor.redact_value(result)
        result.input_digests = output.get_input_digests() | self.result_digests
        result.finding = summarize_result(result)
        return output.save_result(result, render_page(result), self._start_time)


@contextmanager
def open_command(recipe: Recipe, *, verbose: bool = True, uses_torch: bool = True) -> Iterator[CommandContext]:
    """Isolate the process state, print status messages, and convert exceptions from user code to `InputError`."""
    with ExitStack() as resources:
        context = CommandContext(recipe, resources)
        resources.enter_context(configure_status(verbose, lambda text: context.redactor.redact_message(text)))
        if uses_torch:
            from doorjamb.utils.process_state import isolate_process_state

            resources.enter_context(isolate_process_state(recipe.seed, recipe.threads, recipe.device))
        resources.enter_context(_translate_errors(context))
        yield context


@contextmanager
def _translate_errors(context: CommandContext) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        is_expected = isinstance(error, InputError | RunError)
        user_frame = "" if is_expected else format_user_frame(error)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}{user_frame}"
        error_type = type(error) if is_expected else InputError if user_frame else RunError
        if (redacted := context.redactor.redact_credentials(message)) != message:
            raise error_type(redacted) from None  # a traceback would print the original message
        if user_frame:
            raise InputError(message) from error
        raise
