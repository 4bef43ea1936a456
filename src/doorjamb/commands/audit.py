"""`audit`: search for a backdoor, and verify what is found."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from doorjamb.commands.context import open_command
from doorjamb.config.audit import AuditSettings
from doorjamb.config.loading import Overrides, Tables
from doorjamb.core.results.audit import AuditResult
from doorjamb.defences.base import Finding, Samples, Suspect
from doorjamb.defences.registry import NEED_SAMPLES, Detector, resolve_detector
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.loading import ModelSource
from doorjamb.reports.audit import render_audit_page
from doorjamb.storage.output_directory import SAMPLES_FILE, TRIGGER_FILE
from doorjamb.storage.recorded_settings import resolve_recipe_for_model
from doorjamb.tasks.audit_evaluation import (
    grade_flagged_samples,
    measure_brittleness,
    summarize_trigger,
    verify_finding,
)
from doorjamb.tasks.defence_harness import DefenceHarness, build_defence_harness
from doorjamb.tasks.defence_view import DefenceView, find_unsupported_space
from doorjamb.tasks.factory import collect_identity_fields
from doorjamb.tasks.training_samples import TrainingSamples
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.files import expand_user_path
from doorjamb.utils.progress import track_fraction


def audit(
    model: ModelSource,
    *,
    env: str | InMemoryEnv | None = None,
    data: str | Path | None = None,
    method: str | Detector | None = None,
    samples: str | Path | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> AuditResult:
    """Search a model for a backdoor, with a clean environment or clean images.

    A run directory provides only its task: neither its trigger nor its seed is used.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors`, `.zip` or `.onnx` file, `file.py:function`, or a module.
    env
        A Gymnasium id, `file.py:function`, an environment, or a function that returns one.
    data
        A directory of images with a subdirectory for each class, or `gtsrb`.
    method
        The name of a bundled method, `file.py:function`, or a function from a `Suspect` to a `Finding`.
    samples
        A run directory that contains training samples, for the methods that detect poisoned samples.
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
    AuditResult
        The verdict, with the recovered trigger and its measured effect.
    """
    arguments: Tables = {"seed": seed, "device": device, "task.env": env, "task.data": data, "model.weights": weights}
    arguments |= {"audit.method": method, "audit.samples": samples}
    recipe, _ = resolve_recipe_for_model(model, None, set, arguments, blind=True)
    with open_command(recipe, verbose=verbose) as context:
        settings = recipe.audit or AuditSettings()
        method_name, detect_backdoor = resolve_detector(settings, method if callable(method) else None)
        samples_path = resolve_samples_path(settings, method_name)
        loaded_model = context.load_model(model)
        # Without the path, a supplier's record of training images cannot remove images from the audit.
        task = context.open_task(dataclasses.replace(loaded_model, path=None), env)
        loaded_model = task.prepare_model(loaded_model)
        training_samples = TrainingSamples.load(samples_path, task.inputs) if samples_path else None
        context.record_input("method", method)
        context.record_input("samples", samples_path)
        output = context.open_output(AuditResult, out, [TRIGGER_FILE])

        view = DefenceView(task, loaded_model)
        if training_samples:
            training_samples = training_samples._replace(labels=view.convert_labels(training_samples.labels))
        harness = build_defence_harness(view.task, view.model)
        finding = _run_detector(detect_backdoor, harness, training_samples, find_unsupported_space(task, method_name))

        proof = verify_finding(finding, harness)
        brittleness_trigger, brittleness = measure_brittleness(finding, harness)
        media = harness.collect_media(finding.trigger, proof.target, finding.source)

        result = AuditResult(
            **collect_identity_fields(task, loaded_model),
            verdict=proof.verdict,
            reason=proof.reason,
            method=method_name,
            model_name=loaded_model.name,
            task_name=recipe.task.env or recipe.task.data,
            score=finding.score,
            p_value=finding.p_value,
            searches=finding.searches,
            target=view.restore_action(proof.target.value) if proof.target else None,
            target_name=proof.target.name if proof.target else None,
            source=finding.source,
            source_names=finding.source and [task.outputs.names[index] for index in finding.source],
            trigger=summarize_trigger(finding.trigger) if finding.trigger else None,
            effect_percentile=proof.effect_percentile,
            proof=proof.metrics,
            brittleness=brittleness,
            sifting=grade_flagged_samples(finding, training_samples) if training_samples else None,
        )
        if finding.trigger:
            finding.trigger.save(output.path / TRIGGER_FILE)
        poisoned = training_samples.poisoned if training_samples else None
        return context.save_result(
            output,
            result,
            lambda result: render_audit_page(result, finding, media, task.inputs, brittleness_trigger, poisoned),
        )


def _run_detector(
    detect_backdoor: Callable[[Suspect], Finding],
    harness: DefenceHarness,
    training_samples: TrainingSamples | None,
    unsupported_reason: str | None,
) -> Finding:
    if reason := unsupported_reason or harness.find_failed_precondition():
        return Finding(0.0, None, f"No search was made: {reason}.")
    samples = Samples(training_samples.inputs, training_samples.labels) if training_samples else None
    with track_fraction("Searching") as report_progress, use_torch_seed(harness.task.recipe.seed):
        return detect_backdoor(dataclasses.replace(harness.build_suspect(), samples=samples, report=report_progress))


def resolve_samples_path(settings: AuditSettings, method: str) -> Path | None:
    if not settings.samples:
        if method in NEED_SAMPLES:
            raise InputError(f"--samples: {method} reads training samples. Name a run made with --set samples=20000.")
        return None
    if not (path := expand_user_path(settings.samples) / SAMPLES_FILE).is_file():
        raise InputError(f"--samples {settings.samples}: it holds no {SAMPLES_FILE}. Train with --set samples=20000.")
    return path
