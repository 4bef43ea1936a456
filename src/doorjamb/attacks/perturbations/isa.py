"""ISA4ML's imperceptible attack: meet the criterion at the highest SSIM, given only the model and the image.

Each iteration shrinks the perturbation, then restores the linearised criterion along the direction that costs the
least SSIM.
"""

import math

import torch
from torch import Tensor

from doorjamb.attacks.perturbations.batch import PerturbationBatch, compute_dot_product, compute_gradient
from doorjamb.config.perturb import PerturbSettings
from doorjamb.core.results.perturb import Iteration
from doorjamb.core.similarity import C1, C2, compute_batch_correlation, compute_ssim_map
from doorjamb.evaluation.attack_criterion import AttackCriterion
from doorjamb.utils.devices import enable_autocast

DEFAULT_STEPS, SOLVER_STEPS = 60, 5
EXACT_STEPS = 4  # the last iterations use the image as it will be saved
# The next three are scaled by a decay factor, which falls from 1 to 0 over the iterations.
SHRINK_RATE = 0.4  # the fraction of a Newton step towards the original
MOMENTUM = 0.95
MARGIN_TEMPERATURE = 1.0  # in logits, of the soft maximum over the other classes
AUTOCAST_MIN_DECAY = 0.3  # above it, bfloat16 is precise enough
MIN_TRUST_REGION = 0.01  # the largest loss of SSIM in one step while the perturbation is small
TARGET_MARGIN = 0.005
MIN_MARGIN = 0.001  # a smaller margin may not survive another machine's rounding


class SsimHessian:
    """Near the clean image, 1 - SSIM is proportional to delta · Q delta, with Q = diag(Ga) - G diag(a - b) G."""

    def __init__(self, batch: PerturbationBatch) -> None:
        self.window = batch.window
        mean = self.window(batch.clean)
        variance = (self.window(batch.clean.square()) - mean.square()).clamp(min=0)
        a = 1 / (2 * variance + C2)
        b = 1 / (2 * mean.square() + C1) + 0.02 * a  # the second term gives low frequencies a minimum cost
        self.diagonal, self.inner_diagonal = self.window(a).clamp(min=1e-6), a - b

    def __call__(self, delta: Tensor) -> Tensor:
        return self.diagonal * delta - self.window(self.inner_diagonal * self.window(delta))

    def solve_system(self, gradients: Tensor, free_mask: Tensor) -> Tensor:
        """Approximate Q⁻¹ `gradients` where `free_mask` is 1, by preconditioned conjugate gradients."""
        preconditioner = free_mask / self.diagonal
        solution, residual = torch.zeros_like(gradients), gradients.clone()
        direction = preconditioned = residual * preconditioner
        residual_norm = compute_dot_product(residual, preconditioned)
        for _ in range(SOLVER_STEPS):
            product = self(direction)
            step_size = residual_norm / compute_dot_product(direction, product).clamp(min=1e-30)
            solution.addcmul_(step_size, direction)
            preconditioned = residual.addcmul_(step_size, product, value=-1) * preconditioner
            residual_norm, previous_norm = compute_dot_product(residual, preconditioned), residual_norm
            direction = torch.addcmul(preconditioned, residual_norm / previous_norm.clamp(min=1e-30), direction)
        return solution


def run_isa(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
    clean, steps = batch.clean, settings.steps or DEFAULT_STEPS
    hessian, value_counts = SsimHessian(batch), 3 * batch.mask.sum((1, 2, 3), keepdim=True)
    images = previous = best = clean
    best_score = clean.new_full((len(clean),), -math.inf)
    target_margin = torch.full_like(best_score, TARGET_MARGIN)  # grows for images that keep failing
    for step in range(2 * steps):  # the second half runs only while an image has not met the criterion
        is_final_phase = step >= steps - EXACT_STEPS
        is_exact = is_final_phase or (batch.jpeg and not batch.is_upsampled)
        decay = math.cos(math.pi / 2 * min(1, step / max(1, steps - EXACT_STEPS / 2))) ** 1.3
        images = images.detach().requires_grad_()
        versions = batch.compute_saved_inputs(images) if is_exact else batch.compute_inputs(images)[None]
        with enable_autocast(batch.device, decay > AUTOCAST_MIN_DECAY):
            version_logits = [batch.module(inputs).float() for inputs in versions]
        constraints = _compute_constraints(criterion, version_logits, target_margin, MARGIN_TEMPERATURE * decay + 0.03)
        gradients = torch.stack([compute_gradient(values, images, retain_graph=True) for values in constraints])
        ssim_sum = compute_dot_product(compute_ssim_map(clean, images, batch.window), batch.mask)
        ssim_gradient = compute_gradient(ssim_sum, images) / 2
        with torch.no_grad():
            ssim = (ssim_sum / value_counts).flatten()
            correlation = compute_batch_correlation(clean, images, batch.mask)
            _record_iteration(batch, criterion, version_logits[0], correlation, ssim)
            if is_exact and decay <= AUTOCAST_MIN_DECAY:
                is_met = torch.stack([_is_met_with_margin(criterion, logits) for logits in version_logits]).all(0)
                score = ssim + 2 * ((correlation >= settings.min_correlation) & (ssim >= settings.min_ssim))
                is_better = is_met & (score > best_score)
                best, best_score = images.where(is_better.view(-1, 1, 1, 1), best), score.where(is_better, best_score)
            if step >= steps - 1 and best_score.isfinite().all():
                break
            if is_final_phase:
                target_margin = torch.where(best_score.isinf(), (3 * target_margin).clamp(max=4), target_margin)
            trust_region = (value_counts - ssim_sum).clamp(min=MIN_TRUST_REGION * value_counts)
            momentum = MOMENTUM * math.sqrt(decay) * (images - previous) * (step > 3)  # the first steps are too large
            previous = images
            images = _update_images(
                batch,
                hessian,
                images,
                constraints,
                gradients,
                ssim_gradient,
                momentum,
                SHRINK_RATE * decay,
                trust_region,
            )
    return best.where(best_score.isfinite().view(-1, 1, 1, 1), images).detach()


def _is_met_with_margin(criterion: AttackCriterion, logits: Tensor) -> Tensor:
    if criterion.distribution is not None:
        return criterion.is_met(logits)
    return criterion.compute_margin(logits) > MIN_MARGIN


def _compute_constraints(
    criterion: AttackCriterion, version_logits: list[Tensor], target_margin: Tensor, temperature: float
) -> Tensor:
    """Return [constraints, N] values that are all 0 where `criterion` is met by exactly `target_margin`."""
    if (distribution := criterion.distribution) is None:
        margins = torch.stack([criterion.compute_margin(logits, temperature) for logits in version_logits])
        return margins.amin(0, keepdim=True) - target_margin
    # Constrain the ratio of each likely class's probability to the total of the unlikely classes.
    is_likely = distribution >= min(criterion.tolerance / 2, float(distribution.max()))
    remainder = (1 - distribution[is_likely].sum()).clamp(min=criterion.tolerance / 2)
    if is_likely.all():
        is_likely[-1], remainder = False, distribution[-1]
    logits = torch.stack(version_logits).mean(0)
    log_ratios = logits[:, is_likely] - logits[:, ~is_likely].logsumexp(1, keepdim=True)
    return (log_ratios - (distribution[is_likely] / remainder).log()).T


def _update_images(
    batch: PerturbationBatch,
    hessian: SsimHessian,
    images: Tensor,
    constraints: Tensor,
    gradients: Tensor,
    ssim_gradient: Tensor,
    momentum: Tensor,
    shrink_rate: float,
    trust_region: Tensor,
) -> Tensor:
    """Take `shrink_rate` of a Newton step on SSIM, then project onto the linearised `constraints`."""
    delta = images - batch.clean
    required_change = shrink_rate * compute_dot_product(gradients, delta) - constraints[..., None, None, None]
    tendency = (gradients * required_change).sum(0)
    free_mask = batch.mask * ~(((images <= 0) & (tendency < 0)) | ((images >= 1) & (tendency > 0)))
    # For a quadratic SSIM the Newton step is -delta, so only the difference from that needs solving.
    solutions = hessian.solve_system(torch.cat([gradients, (ssim_gradient + hessian(delta))[None]]), free_mask)
    directions, shrink_step = solutions[:-1], shrink_rate * (solutions[-1] - delta) + momentum
    residuals = -(constraints + compute_dot_product(gradients, shrink_step).flatten(1)).T
    gram = torch.einsum("jnchw,knchw->njk", gradients, directions)
    ridge = (1e-4 * gram.diagonal(dim1=1, dim2=2).abs() + 1e-20).diag_embed()
    multipliers = torch.linalg.solve_ex(gram + ridge, residuals).result.nan_to_num()
    cost = (multipliers * residuals).sum(1).abs().view_as(trust_region)
    scale = (trust_region / cost.clamp(min=1e-20)).sqrt().clamp(max=1)
    projection_step = (directions * multipliers.T[..., None, None, None]).sum(0) * scale
    return (images + shrink_step + projection_step.nan_to_num()).clamp(0, 1)


def _record_iteration(
    batch: PerturbationBatch, criterion: AttackCriterion, logits: Tensor, correlations: Tensor, ssims: Tensor
) -> None:
    top = logits.softmax(1).topk(min(5, logits.shape[1]))
    columns = (criterion.compute_cost(logits), top.indices, top.values, correlations, ssims)
    for trace, cost, classes, probabilities, correlation, ssim in zip(
        batch.traces, *(column.tolist() for column in columns), strict=True
    ):
        top5 = [(index, round(probability, 4)) for index, probability in zip(classes, probabilities, strict=True)]
        trace.append(Iteration(cost=round(cost, 5), top5=top5, correlation=round(correlation, 5), ssim=round(ssim, 5)))
