"""The perturbation methods, by the name that `perturb.method` gives."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from doorjamb.attacks.perturbations.batch import PerturbationBatch
from doorjamb.config.perturb import PerturbSettings
from doorjamb.evaluation.attack_criterion import AttackCriterion
from doorjamb.exceptions import InputError, RunError
from doorjamb.utils.registry import Registry
from doorjamb.utils.user_code import translate_user_errors, validate_options

type Perturbation = Callable[[PerturbationBatch, AttackCriterion, PerturbSettings], Tensor]

PERTURBATIONS = Registry[Perturbation](
    "perturb.method",
    "doorjamb.attacks.perturbations",
    {
        "isa": "isa:run_isa",
        "fgsm": "gradient_sign:run_fgsm",
        "pgd": "gradient_sign:run_pgd",
        "lbfgs": "lbfgs:run_lbfgs",
        "jsma": "jsma:run_jsma",
    },
)


def resolve_perturbation(settings: PerturbSettings, name: str, function: Perturbation | None = None) -> Perturbation:
    """Return `function`, or else the method called `name`, with its options bound and its result validated."""
    perturbation = function or PERTURBATIONS.resolve_name(name)
    if not function and name in PERTURBATIONS and name != "isa" and (settings.distribution or settings.survive):
        raise InputError(f"perturb.method: only isa can match a distribution or survive JPEG, not {name}.")
    with translate_user_errors(f"perturb.method {name} must take a batch, a criterion and the settings"):
        options = validate_options(partial(perturbation, None, None), settings.options or {}, "perturb")  # type: ignore[arg-type]

    def run_method(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
        clean = batch.clean.clone()
        images = perturbation(batch, criterion, settings, **options)
        if not isinstance(images, Tensor) or not images.is_floating_point() or images.shape != clean.shape:
            is_tensor = isinstance(images, Tensor)
            description = f"{images.dtype} of shape {tuple(images.shape)}" if is_tensor else type(images).__name__
            raise InputError(
                f"perturb.method: {name} returned {description}; expected a float tensor of shape {tuple(clean.shape)}."
            )
        if not batch.clean.equal(clean):
            raise InputError(f"perturb.method: {name} modified batch.clean in place; modify a clone of it instead.")
        if not images.isfinite().all():
            raise RunError(f"perturb.method: {name} returned NaN or infinite pixel values.")
        return images.to(clean)

    return run_method
