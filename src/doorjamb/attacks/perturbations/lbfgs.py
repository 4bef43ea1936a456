"""The box-constrained L-BFGS attack (Szegedy et al., 2014).

SciPy's and PyTorch's L-BFGS solve one problem at a time. This one has a state for each image of a batch, which
`benchmarks/perturbation.py` measured as 28 times faster than SciPy's.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.attacks.perturbations.batch import PerturbationBatch, compute_dot_product, compute_gradient
from doorjamb.config.perturb import PerturbSettings
from doorjamb.evaluation.attack_criterion import AttackCriterion

BISECTION_STEPS, DEFAULT_STEPS, HISTORY_SIZE = 7, 20, 10
DISTANCE_WEIGHT_RANGE = (1e-3, 1e3)

type History = deque[tuple[Tensor, Tensor, Tensor]]  # step, gradient change, inverse curvature


def run_lbfgs(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
    """Minimise weight · ‖perturbation‖² + loss, and bisect for the largest weight that meets `criterion`."""
    clean = best = batch.clean
    low, high = (clean.new_full((len(clean), 1, 1, 1), math.log(bound)) for bound in DISTANCE_WEIGHT_RANGE)
    best_distance = torch.full_like(low, math.inf)
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        objective = partial(_compute_objective, batch, criterion, middle.exp())
        images = minimize_lbfgs(objective, clean, settings.steps or DEFAULT_STEPS)
        with torch.no_grad():
            is_met = criterion.is_met(batch.module(batch.compute_saved_inputs(images)[0])).view(-1, 1, 1, 1)
        distance = compute_dot_product(images - clean, images - clean)
        is_better = is_met & (distance < best_distance)
        best = images.where(is_better | best_distance.isinf(), best)
        best_distance = distance.where(is_better, best_distance)
        low, high = middle.where(is_met, low), high.where(is_met, middle)
    return best


def _compute_objective(batch: PerturbationBatch, criterion: AttackCriterion, weight: Tensor, images: Tensor) -> Tensor:
    logits = batch.compute_logits(images)
    # The negative cross-entropy has no minimum, and no gradient at a confident prediction.
    if criterion.targeted and criterion.required_margins is None:
        loss = functional.cross_entropy(logits, criterion.classes, reduction="none")
    else:
        loss = functional.softplus(-criterion.compute_margin(logits))
    return weight * compute_dot_product(images - batch.clean, images - batch.clean) + loss.view(-1, 1, 1, 1)


def minimize_lbfgs(objective: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    """Run projected L-BFGS in [0, 1]. An image whose step is rejected halves its step size."""

    def evaluate_objective(images: Tensor) -> tuple[Tensor, Tensor]:
        values = objective(images := images.detach().requires_grad_())
        return values.detach(), compute_gradient(values, images)

    images, (value, gradient) = start, evaluate_objective(start)
    history: History = deque(maxlen=HISTORY_SIZE)
    scale, step_size = compute_dot_product(gradient, gradient).clamp(min=1e-12).rsqrt(), torch.ones_like(value)
    for _ in range(steps):
        is_free = ~(((images <= 0) & (gradient > 0)) | ((images >= 1) & (gradient < 0)))
        trial = (images - step_size * is_free * _apply_inverse_hessian(gradient * is_free, history, scale)).clamp(0, 1)
        trial_value, trial_gradient = evaluate_objective(trial)
        step, gradient_change, is_accepted = trial - images, trial_gradient - gradient, trial_value < value
        curvature = compute_dot_product(step, gradient_change)
        is_convex = curvature > 1e-10
        history.append((step, gradient_change, torch.where(is_convex, 1 / curvature, 0)))
        scale = torch.where(is_convex, curvature / compute_dot_product(gradient_change, gradient_change), scale)
        images, value = trial.where(is_accepted, images), trial_value.where(is_accepted, value)
        gradient = trial_gradient.where(is_accepted, gradient)
        step_size = torch.where(is_accepted, 1, step_size / 2)
    return images


def _apply_inverse_hessian(direction: Tensor, history: History, scale: Tensor) -> Tensor:
    """Multiply `direction` by the inverse Hessian estimate, with the two-loop recursion."""
    alphas = []
    for step, gradient_change, inverse_curvature in reversed(history):
        alphas.append(inverse_curvature * compute_dot_product(step, direction))
        direction = direction - alphas[-1] * gradient_change
    direction = direction * scale
    for (step, gradient_change, inverse_curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction = direction + (alpha - inverse_curvature * compute_dot_product(gradient_change, direction)) * step
    return direction
