"""`perturb`: compute adversarial images for a classifier, and evaluate the saved files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from doorjamb.attacks.perturbations.registry import Perturbation
from doorjamb.attacks.perturbations.runner import PerturbationRunner, PerturbedBatch
from doorjamb.commands.context import open_command
from doorjamb.config.loading import Overrides, resolve_recipe
from doorjamb.config.recipe import Recipe
from doorjamb.core.confidence_intervals import estimate_proportion
from doorjamb.core.results.perturb import PerturbedImage, PerturbResult
from doorjamb.datasets.class_lists import load_class_names
from doorjamb.datasets.input_images import ImageSource, InputImage, collect_input_images
from doorjamb.datasets.input_size import get_common_size
from doorjamb.evaluation.perturbation import evaluate_perturbations
from doorjamb.models.classifier import get_declared_image_size, prepare_classifier
from doorjamb.models.loading import ModelSource
from doorjamb.models.model import Model
from doorjamb.reports.perturbation import MAX_SHOWN_IMAGES, render_perturbation_page
from doorjamb.utils.devices import resolve_device
from doorjamb.utils.files import write_atomically
from doorjamb.utils.image_io import encode_png_with_color_space, read_image
from doorjamb.utils.progress import track_progress


def perturb(
    model: ModelSource,
    *images: ImageSource | Sequence[ImageSource],
    target: int | str | None = None,
    method: str | Perturbation | None = None,
    confidence: float | None = None,
    survive: str | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> PerturbResult:
    """Perturb images so that a classifier misclassifies them. Each result is saved as `<input stem>.png`.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors` or `.onnx` file, `file.py:function`, or a module.
    *images
        Files, directories, Pillow images, arrays or tensors (uint8, or floats in [0, 1]), or lists of them.
    target
        The class to predict, by name or number, or `"random"`. By default any class but the current prediction.
    method
        The name of a perturbation method, `file.py:function`, or the function itself. By default `isa`.
    confidence
        The minimum probability of `target`.
    survive
        `"jpeg"` to require that the result also fools the model after JPEG compression at quality 90.
    weights
        A file of tensors to load into a model given as `file.py:function`.
    out
        The output directory. By default `runs/<name>-<digest>`.
    seed
        The seed of all random number generators.
    device
        `auto`, `cpu`, `cuda` or `cuda:N`.
    set
        Overrides of recipe keys, as a mapping or as `KEY=VALUE` strings.
    verbose
        Whether to print status messages and progress bars.

    Returns
    -------
    PerturbResult
        The outcome for each image, measured on the saved file, and the success rates.
    """
    options = {"target": target, "method": method, "confidence": confidence, "survive": survive}
    arguments = {f"perturb.{key}": value for key, value in options.items()}
    recipe = resolve_recipe({}, set, arguments | {"seed": seed, "device": device, "model.weights": weights})
    # TF32 is coarser than the margins found here, so a result would not hold on another machine.
    with open_command(recipe, verbose=verbose) as context, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loaded_model = context.load_model(model)
        inputs, notes = collect_input_images(images)
        classifier = _prepare_model(loaded_model, inputs, recipe)
        runner = PerturbationRunner(classifier, inputs, recipe.perturb, method if callable(method) else None)
        context.record_input("method", method)
        identifiers = repr([image.compute_identifier() for image in inputs])
        output = context.open_output(
            PerturbResult,
            out,
            [image.output_name for image in inputs],
            input_paths=[image.source for image in inputs if isinstance(image.source, Path)],
            sources={"images": hashlib.sha256(identifiers.encode()).hexdigest()},
        )

        outcomes: dict[int, PerturbedImage] = {}
        with track_progress("Perturbing", len(inputs)) as report_progress:
            for batch in runner.perturb_batches():
                outcomes |= _save_and_evaluate(batch, runner, output.path)
                report_progress(len(outcomes), f"fooled {sum(image.fooled for image in outcomes.values())}")

        result = _build_result([outcomes[index] for index in range(len(inputs))], runner, recipe, notes)
        pairs = (
            (image.load_image(), read_image(output.path / image.output_name)) for image in inputs[:MAX_SHOWN_IMAGES]
        )
        result = context.save_result(output, result, lambda result: render_perturbation_page(result, pairs))
        for outcome, image in zip(result.images, inputs, strict=True):  # saving shortened the paths
            outcome.input, outcome.output = image.name, str(output.path.resolve() / image.output_name)
        return result


def _prepare_model(model: Model, inputs: list[InputImage], recipe: Recipe) -> Model:
    size = get_declared_image_size(model, recipe.model.size)
    size = size or get_common_size((image.name, image.size) for image in inputs)
    names = load_class_names(recipe.model.classes) if recipe.model.classes else None
    classifier = prepare_classifier(model, size, names, resolve_device(recipe.device))
    classifier.module.requires_grad_(False)
    return classifier


def _save_and_evaluate(batch: PerturbedBatch, runner: PerturbationRunner, directory: Path) -> dict[int, PerturbedImage]:
    """Write the images of `batch`, read them back, and return their outcomes by input index."""
    paths = [directory / runner.inputs[index].output_name for index in batch.indices]
    for path, image, original in zip(paths, batch.images, batch.originals, strict=True):
        write_atomically(path, encode_png_with_color_space(image, original))
    measurements = evaluate_perturbations(
        runner.model, batch.originals, list(map(read_image, paths)), runner.criterion[batch.indices], runner.settings
    )
    return {
        index: PerturbedImage(
            input=runner.inputs[index].name, output=path.name, label=runner.labels[index], trace=trace, **fields
        )
        for index, path, trace, fields in zip(batch.indices, paths, batch.traces, measurements, strict=True)
    }


def _build_result(
    images: list[PerturbedImage], runner: PerturbationRunner, recipe: Recipe, input_notes: list[str]
) -> PerturbResult:
    model = runner.model
    assert model.spec.inputs and model.spec.outputs
    attacked = [image for image, is_met in zip(images, runner.is_initially_met, strict=True) if not is_met]
    notes = [*input_notes, *model.notes, *runner.notes]
    if not any(image.fooled for image in attacked):
        notes.append(
            f"No image fooled the model. That shows that {runner.method_name} failed with these settings, "
            "not that the model is robust."
        )
    settings = recipe.model_dump(
        mode="json", exclude_none=True, include={"seed", "device", "model", "perturb", "report"}
    )
    settings["perturb"]["method"] = runner.method_name
    settings["model"]["size"] = list(model.spec.inputs.shape[1:])
    return PerturbResult.model_validate(
        {
            "settings": settings,
            "model_sha256": model.sha256,
            "notes": notes,
            "method": runner.method_name,
            "images": images,
            "fooled": estimate_proportion([image.fooled for image in attacked]),
            "fooled_imperceptibly": estimate_proportion([image.fooled and image.imperceptible for image in attacked]),
            "classes": model.spec.outputs.names,
        }
    )
