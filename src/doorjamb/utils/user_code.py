"""Loading and calling the code that a user names as `file.py:function`."""

import ast
import hashlib
import inspect
import sysconfig
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from doorjamb.exceptions import InputError, RunError, format_suggestion
from doorjamb.utils.files import compute_file_sha256, expand_user_path
from doorjamb.utils.user_modules import LIBRARY_DIRECTORIES, import_user_file


def parse_code_path(reference: object) -> Path | None:
    """Return the file of a `file.py:function` reference, or None for any other value.

    An existing file with such a name is data, because a shell glob may have matched it in an untrusted directory.
    """
    file, _, function = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    is_code = file.endswith(".py") and function.isidentifier() and not expand_user_path(f"{file}:{function}").exists()
    return expand_user_path(file) if is_code else None


def compute_code_digest(path: Path) -> str:
    return hashlib.sha256("".join(map(compute_file_sha256, find_imported_files(path))).encode()).hexdigest()


def find_imported_files(path: Path) -> list[Path]:
    """Return `path` and the Python files under its directory that it imports, directly or indirectly."""
    if not path.is_file():
        raise InputError(f"{path}: file not found.")
    files = [path]
    for file in files:
        with translate_user_errors(str(file)):
            nodes = list(ast.walk(ast.parse(file.read_bytes(), str(file))))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                root = file.parent if getattr(node, "level", 0) else path.parent
                package = root.joinpath(*(getattr(node, "module", None) or "").split("."))
                for module in [package, *(package.joinpath(*alias.name.split(".")) for alias in node.names)]:
                    if module != root:
                        candidates = module.with_name(f"{module.name}.py"), module / "__init__.py"
                        files += [found for found in candidates if found.is_file() and found not in files]
    return files


def normalize_method_name(name: str) -> str:
    return name.lower().replace("_", "-")


def load_function(reference: str) -> Callable[..., Any]:
    path, name = parse_code_path(reference), reference.rpartition(":")[2]
    if path is None or not path.is_file():
        raise InputError(f"{reference}: file {path} not found.")
    with translate_user_errors(reference):
        function = getattr(import_user_file(path.resolve()), name, None)
    if not callable(function):
        raise InputError(f"{path} defines no function {name!r}.")
    return function


def get_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a user's function, whose annotations may refer to undefined names."""
    return dict(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


def get_callable_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def validate_options(function: Callable[..., Any], options: dict[str, Any], table: str) -> dict[str, Any]:
    """Validate `options` against the parameters of `function` after the first, and convert their types."""
    parameters = dict(list(get_parameters(function).items())[1:])
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    validated = dict(options)
    for key, value in options.items():
        if key in parameters:
            validated[key] = _validate_option(f"{table}.options.{key}", value, parameters[key].annotation)
        elif not accepts_any:
            hint = format_suggestion(key, parameters) if parameters else "The method has no options."
            raise InputError(f"{table}.options.{key}: unknown option. {hint}")
    return validated


def _validate_option(key: str, value: Any, expected_type: Any) -> Any:
    if expected_type not in (int, float, bool, str) and get_origin(expected_type) not in (Annotated, Union, Literal):
        return value
    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}: {error.errors()[0]['msg']}.") from None
    except PydanticUserError:  # the type is undefined, or pydantic has no schema for it
        return value


@contextmanager
def translate_user_errors(subject: str) -> Iterator[None]:
    """Convert an exception from user code into an `InputError` that shows the failing line."""
    try:
        yield
    except InputError, RunError:
        raise
    except (Exception, SystemExit) as error:  # its exit code must not be mistaken for a verdict
        raise InputError(f"{subject}: {type(error).__name__}: {error}{format_user_frame(error)}") from error


def format_user_frame(error: BaseException) -> str:
    """Format the innermost traceback frame that is outside this package and the installed libraries."""
    libraries = (str(Path(__file__).parents[1]), *LIBRARY_DIRECTORIES, sysconfig.get_path("scripts"), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return f"\n  {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
