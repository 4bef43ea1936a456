"""Detection and repair methods by name."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from doorjamb.config.audit import AuditSettings
from doorjamb.config.repair import RepairSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.defences.base import Finding, Suspect
from doorjamb.exceptions import InputError
from doorjamb.utils.registry import Registry
from doorjamb.utils.user_code import get_callable_name, normalize_method_name, validate_options

Detector = Callable[..., Finding]
Repairer = Callable[..., nn.Module]

DEFAULT_REPAIRER = "rebuild"

DETECTORS = Registry[Detector](
    "audit.method",
    "doorjamb.defences",
    {
        "auto": "pipeline:detect_backdoor",
        "neural-cleanse": "baselines.neural_cleanse:run_neural_cleanse",
        "spectral": "baselines.sample_detection:detect_spectral_signatures",
        "clustering": "baselines.sample_detection:detect_activation_clusters",
    },
)
REPAIRERS = Registry[Repairer](
    "repair.method",
    "doorjamb.defences",
    {
        DEFAULT_REPAIRER: "repair.rebuild:rebuild_model",
        "distil": "repair.distil:distil_model",
        "guard": "repair.guard:add_range_guard",
        "fine-tune": "repair.baselines:fine_tune_model",
        "fine-prune": "repair.baselines:fine_prune_model",
        "unlearn": "repair.baselines:unlearn_triggers",
        "subspace": "repair.baselines:add_subspace_projection",
    },
)
NEED_SAMPLES = ("spectral", "clustering")
NEEDS_IMAGES = {"distil": True, "unlearn": True, "guard": False}


def resolve_detector(
    settings: AuditSettings, function: Detector | None = None
) -> tuple[str, Callable[[Suspect], Finding]]:
    """Return the method's name, and the method with its options bound. `function` replaces `settings.method`."""
    name, method = _bind_method(DETECTORS, function or settings.method or "auto", settings.options, Finding)
    if name == "auto" and not function:
        method = functools.partial(method, false_alarm_rate=settings.false_alarm_rate)

    def detect_backdoor(suspect: Suspect) -> Finding:
        finding: Finding = method(suspect)
        if not np.isfinite(finding.score):
            raise InputError(f"audit.method: {name} gave the score {finding.score}.")
        for trigger in filter(None, [finding.trigger, *finding.harmful, *finding.gallery.values()]):
            if not trigger.mask.shape == trigger.pattern.shape == suspect.inputs.shape or not trigger.mask.any():
                raise InputError(f"audit.method: {name} gave a trigger that is empty, or not {suspect.inputs.shape}.")
        return finding

    return name, detect_backdoor


def resolve_repairer(
    settings: RepairSettings, inputs: InputSpace, function: Repairer | None = None
) -> tuple[str, Callable[[Suspect], nn.Module]]:
    """Return the method's name, and the method with its options bound. `function` replaces `settings.method`."""
    name = settings.method if settings.method and settings.method.lower() != "auto" else DEFAULT_REPAIRER
    if NEEDS_IMAGES.get(normalize_method_name(name), inputs.is_image) != inputs.is_image:
        raise InputError(f"repair.method: {name} needs {'vectors' if inputs.is_image else 'images or frames'}.")
    return _bind_method(REPAIRERS, function or name, settings.options, nn.Module)


def _bind_method(
    registry: Registry[Any], method: str | Callable[..., Any], options: dict[str, Any], return_type: type
) -> tuple[str, Callable[..., Any]]:
    if isinstance(method, str):
        name, function = normalize_method_name(method) if method in registry else method, registry.resolve_name(method)
    else:
        name, function = get_callable_name(method), method
    options = validate_options(function, options, registry.key.partition(".")[0])

    def call_method(suspect: Suspect, **defaults: Any) -> Any:
        if not isinstance(result := function(suspect, **defaults | options), return_type):
            raise InputError(f"{registry.key}: {name} gave {type(result).__name__}, not a {return_type.__name__}.")
        return result

    return name, call_method
