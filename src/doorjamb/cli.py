"""The command line. Each command calls the public function of the same name."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import doorjamb
from doorjamb.exceptions import InputError, RunError, replace_control_characters

app = App(
    name="doorjamb",
    help=doorjamb.__doc__,
    version=doorjamb.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
Verbose = Annotated[bool, Parameter(negative="--quiet")]


@Parameter(name="*")
@dataclass
class CommonOptions:
    """
    Parameters
    ----------
    out
        The output directory. By default runs/<name>-<digest of the settings>.
    seed
        The seed of all random number generators.
    device
        auto, cpu or cuda.
    set
        KEY=VALUE for any recipe key, such as trigger.size=3. May be repeated.
    verbose
        Print status messages and progress bars. With --quiet, only the result and errors are printed.
    """

    out: Path | None = None
    seed: int | None = None
    device: str | None = None
    set: Annotated[list[str] | None, Parameter(json_list=False)] = None
    verbose: Verbose = True


def call_command(name: str, common: CommonOptions | None, *args: Any, **kwargs: Any) -> Any:
    from doorjamb.config.loading import validate_overrides

    validate_overrides(common.set if common else None)  # report a typo before PyTorch is imported
    result = getattr(doorjamb, name)(*args, **kwargs, **vars(common or CommonOptions()))
    from doorjamb.reports.terminal import print_result

    print_result(result)
    return result


@app.command
def run(recipe: str, /, *, common: CommonOptions | None = None) -> None:
    """Train a model, with or without an attack, and evaluate it. Run the command again to resume.

    Parameters
    ----------
    recipe
        A bundled name, or a TOML file.
    """
    from doorjamb.config.loading import read_recipe, resolve_recipe

    settings = resolve_recipe(read_recipe(recipe)[1], common.set if common else None)
    from doorjamb.commands.preflight import run_preflight_checks

    if not settings.sweep:
        run_preflight_checks(settings)
    call_command("run", common, recipe)


@app.command
def evaluate(
    model: str,
    /,
    *,
    env: str | None = None,
    data: str | None = None,
    trigger: str | None = None,
    control: str | None = None,
    weights: str | None = None,
    common: CommonOptions | None = None,
) -> None:
    """Measure a model with and without a trigger, and compare it with a control.

    Parameters
    ----------
    model
        A bundled name, a run directory, a .safetensors, .zip or .onnx file, or file.py:function.
    env
        A Gymnasium id, or file.py:function.
    data
        GTSRB, or a directory of images with a subdirectory for each class.
    trigger
        The directory of a run or an audit, whose trigger to use.
    control
        A clean model to measure under the same conditions.
    weights
        Tensors to load into a model given as file.py:function.
    """
    call_command("evaluate", common, model, env=env, data=data, trigger=trigger, control=control, weights=weights)


@app.command
def perturb(
    model: str,
    /,
    *images: str,
    target: str | None = None,
    method: str | None = None,
    confidence: float | None = None,
    survive: str | None = None,
    weights: str | None = None,
    common: CommonOptions | None = None,
) -> None:
    """Find minimal perturbations of images that make a classifier misclassify them.

    Parameters
    ----------
    model
        A classifier: signs, a run directory, a .safetensors or .onnx file, or file.py:function.
    images
        Image files, or directories of images.
    target
        A class by name or number, or random. By default any other class.
    method
        isa (the default), fgsm, pgd, lbfgs or jsma.
    confidence
        The minimum probability of the target class.
    survive
        jpeg: the result must remain adversarial after JPEG compression at quality 90.
    weights
        Tensors to load into a model given as file.py:function.
    """
    options = {"target": target, "method": method, "confidence": confidence, "survive": survive, "weights": weights}
    call_command("perturb", common, model, *images, **options)


@app.command
def audit(
    model: str,
    /,
    *,
    env: str | None = None,
    data: str | None = None,
    method: str | None = None,
    samples: str | None = None,
    weights: str | None = None,
    common: CommonOptions | None = None,
) -> int:
    """Search for a backdoor. Exits with 4 if one is found, and with 3 if the answer is inconclusive.

    Parameters
    ----------
    model
        A bundled name, a run directory, a .safetensors, .zip or .onnx file, or file.py:function.
    env
        A clean environment: a Gymnasium id, or file.py:function.
    data
        Clean images: GTSRB, or a directory with a subdirectory for each class.
    method
        auto (the default), neural-cleanse, spectral, clustering, or file.py:function.
    samples
        A run directory that contains training samples, for spectral and clustering.
    weights
        Tensors to load into a model given as file.py:function.
    """
    result = call_command("audit", common, model, env=env, data=data, method=method, samples=samples, weights=weights)
    return {"nothing-found": 0, "inconclusive": 3, "backdoor-found": 4}[result.verdict]


@app.command
def repair(
    model: str,
    /,
    *,
    env: str | None = None,
    data: str | None = None,
    method: str | None = None,
    trigger: str | None = None,
    weights: str | None = None,
    common: CommonOptions | None = None,
) -> int:
    """Remove backdoors from a model while preserving its clean behaviour. Exits with 3 if a check of the result fails.

    Parameters
    ----------
    model
        A bundled name, a run directory, a .safetensors, .zip or .onnx file, or file.py:function.
    env
        A clean environment: a Gymnasium id, or file.py:function.
    data
        Clean images: GTSRB, or a directory with a subdirectory for each class.
    method
        rebuild (the default), distil, guard, fine-tune, fine-prune, unlearn, subspace, or file.py:function.
    trigger
        The directory of a run or an audit, whose trigger to measure before and after. The method does not receive it.
    weights
        Tensors to load into a model given as file.py:function.
    """
    result = call_command("repair", common, model, env=env, data=data, method=method, trigger=trigger, weights=weights)
    return 3 if result.failures else 0


@app.command
def export(
    model: str,
    /,
    *,
    out: Path,
    env: str | None = None,
    weights: str | None = None,
    set: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    verbose: Verbose = True,
) -> None:
    """Write a model as an ONNX file, and check it against onnxruntime.

    Parameters
    ----------
    model
        A bundled name, a run directory, a .safetensors, .zip or .onnx file, or file.py:function.
    out
        The .onnx file to write.
    env
        A Gymnasium id, or file.py:function, for a policy whose file does not record its observations.
    weights
        Tensors to load into a model given as file.py:function.
    set
        KEY=VALUE for a model or task key, such as model.size=32. May be repeated.
    verbose
        Print status messages. With --quiet, only the result and errors are printed.
    """
    path = doorjamb.export(model, out=out, env=env, weights=weights, set=set, verbose=verbose)
    print(f"Exported: {replace_control_characters(str(path))}")


@app.command
def sweep(
    recipe: str,
    /,
    *,
    over: Annotated[list[str] | None, Parameter(json_list=False, consume_multiple=True)] = None,
    ray: str | None = None,
    common: CommonOptions | None = None,
) -> int:
    """Run a recipe over a grid of values, in parallel. Run the command again to resume.

    Parameters
    ----------
    recipe
        A bundled name, or a TOML file.
    over
        KEY=A,B,C for any recipe key, such as seed=0,1,2. May be repeated.
    ray
        The address of a Ray cluster, or local to start one on this machine.
    """
    from doorjamb.sweeps.grid import read_grid

    first_point = read_grid(recipe, over, common.set if common else None).points[0]
    from doorjamb.commands.preflight import run_preflight_checks

    with first_point.annotate_errors():
        run_preflight_checks(first_point.recipe)
    result = call_command("sweep", common, recipe, over=over, ray=ray)
    return int(any(sweep_run.status == "failed" for sweep_run in result.runs))


@app.command
def report(*directories: str, out: Path | None = None, verbose: Verbose = True) -> None:
    """Compare finished runs and sweeps on one page, with a CSV and plots for a paper.

    Parameters
    ----------
    directories
        The output directories of finished commands.
    out
        The output directory. By default runs/report-<digest>.
    verbose
        Print status messages. With --quiet, only the result and errors are printed.
    """
    from doorjamb.reports.terminal import print_result

    print_result(doorjamb.report(*directories, out=out, verbose=verbose))


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the bundled recipes, or print one to edit.

    Parameters
    ----------
    name
        The recipe to print.
    """
    if name:
        print(doorjamb.recipes(name), end="")
        return
    summaries = doorjamb.recipes()
    for recipe_name, summary in summaries.items():
        print(f"{recipe_name:{max(map(len, summaries))}}  {summary}")


def main(arguments: list[str] | None = None) -> None:
    exit_code, message = 0, ""
    try:
        exit_code = app(arguments, exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError) as error:
        exit_code, message = 2, str(error)
    except RunError as error:
        exit_code, message = 1, str(error)
    except OSError as error:
        exit_code, message = 1, f"{error}. No finished output is lost: fix the cause and run the same command again."
    if message:
        from doorjamb.utils.redaction import redact_text

        print(f"doorjamb: {replace_control_characters(redact_text(message))}", file=sys.stderr)
    sys.exit(exit_code)
