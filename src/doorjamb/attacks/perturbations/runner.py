"""Running a perturbation method over any number of images, in batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor, nn

from doorjamb.attacks.perturbations.batch import PerturbationBatch, compute_gradient, compute_working_size
from doorjamb.attacks.perturbations.gradient_masking import ExpectationModule, StraightThroughModule
from doorjamb.attacks.perturbations.registry import Perturbation, resolve_perturbation
from doorjamb.config.perturb import PerturbSettings
from doorjamb.core.results.perturb import Iteration
from doorjamb.datasets.input_images import InputImage
from doorjamb.evaluation.attack_criterion import AttackCriterion, build_criterion, compute_log_odds
from doorjamb.evaluation.perturbation import STOCHASTIC_NOTE, preprocess_images, sample_logits
from doorjamb.exceptions import InputError
from doorjamb.models.classifier import to_float_tensor
from doorjamb.models.model import Model, get_module_device
from doorjamb.utils.user_code import get_callable_name

BATCH_PIXELS = 64 * 32 * 32  # at the working size; a larger batch does not fit the CPU's cache
MIN_BATCH_SIZE, CUDA_BATCH_FACTOR, MAX_DECODED_PIXELS = 4, 16, 2**24
NOISE_MARGIN = 2.0  # the margin required of a stochastic model, in standard deviations of its margin
SATURATED_LOG_PROBABILITY = -80.0  # float32 underflows soon below it


@dataclass(frozen=True)
class PerturbedBatch:
    indices: list[int]  # into the runner's inputs
    originals: list[Image.Image]
    images: list[Image.Image]
    traces: list[list[Iteration]]


class PerturbationRunner:
    """Attacks `inputs` for a prepared classifier. Construction decodes every image and rejects invalid input."""

    def __init__(
        self, model: Model, inputs: Sequence[InputImage], settings: PerturbSettings, method: Perturbation | None = None
    ) -> None:
        assert model.spec.inputs and model.spec.outputs
        self.model, self.inputs, self.settings = model, inputs, settings
        self._input_size, self._device = model.spec.inputs.shape[1:], get_module_device(model.module)
        self.method_name = get_callable_name(method) if method else settings.method
        self._perturbation = resolve_perturbation(settings, self.method_name, method)
        self._batch_indices = list(self._group_inputs())
        self.notes = [STOCHASTIC_NOTE] if model.is_stochastic else []
        clean_logits = self._compute_clean_logits()
        self.labels: list[int] = clean_logits.argmax(1).tolist()
        self.criterion = build_criterion(settings, clean_logits, model.spec.outputs)
        self.is_initially_met: list[bool] = self.criterion.is_met(clean_logits).tolist()
        torch.rand(1, 3, *self._input_size)  # advances the generator, so that a seed gives the same PGD start as in 0.4
        module = self._select_differentiable_module(clean_logits)
        self._module = ExpectationModule(module) if model.is_stochastic else module

    def _group_inputs(self) -> Iterator[list[int]]:
        """Yield batches of indices of images with similar sizes, with bounded memory."""
        pixel_budget = BATCH_PIXELS * (CUDA_BATCH_FACTOR if self._device.type == "cuda" else 1)
        indices: list[int] = []
        for index in sorted(range(len(self.inputs)), key=lambda index: math.prod(self.inputs[index].size)):
            size = self.inputs[index].size
            pixel_count = max(math.prod(compute_working_size(size, self._input_size)), math.prod(self._input_size))
            is_full = len(indices) >= max(MIN_BATCH_SIZE, pixel_budget // pixel_count)
            if indices and (is_full or len(indices) * math.prod(size) > MAX_DECODED_PIXELS):
                yield indices
                indices = []
            indices.append(index)
        yield indices

    def _load_images(self, indices: list[int]) -> list[Image.Image]:
        return [self.inputs[index].load_image() for index in indices]

    def _compute_clean_logits(self) -> Tensor:
        logits = [
            sample_logits(self.model, preprocess_images(self._load_images(indices), self._input_size)[0]).mean(0)
            for indices in self._batch_indices
        ]
        order = torch.tensor([index for indices in self._batch_indices for index in indices]).argsort()
        return torch.cat(logits)[order]

    def _select_differentiable_module(self, clean_logits: Tensor) -> nn.Module:
        """Return the model's module, or a straight-through version if its gradient is masked."""
        module, name = self.model.module, self.model.name
        # Log-probabilities, whose exponentials sum to 1, lose their gradient where the probabilities underflow.
        is_saturated = clean_logits.min() < SATURATED_LOG_PROBABILITY and clean_logits.logsumexp(1).max() < 1e-3
        if not is_saturated and all(_has_gradient(module, batch).all() for batch in self._iterate_model_inputs()):
            return module
        module = StraightThroughModule(module)
        try:
            has_gradient = torch.cat([_has_gradient(module, batch) for batch in self._iterate_model_inputs()])
        except (RuntimeError, IndexError, TypeError) as error:  # for example, it indexes a table with rounded values
            raise InputError(f"{name} has a zero gradient, and a straight-through estimate failed: {error}") from error
        if not has_gradient.any():
            raise InputError(
                f"{name} gives no gradient, or a zero gradient, for these images, so an attack would fail without "
                "showing robustness. Remove any detach, no_grad or thresholding from its forward pass."
            )
        self.notes.append(
            "The model's gradient is masked, so the attack used a straight-through estimate for rounding and bypassed "
            "any final softmax or sigmoid. The results were judged on the unmodified model."
        )
        if zero_count := int((~has_gradient).sum()):
            self.notes.append(f"The gradient is still zero for {zero_count:,} image(s), so the attack can fail there.")
        return module

    def _iterate_model_inputs(self) -> Iterator[Tensor]:
        for indices in self._batch_indices:
            yield to_float_tensor(preprocess_images(self._load_images(indices), self._input_size)[0], self._device)

    def perturb_batches(self) -> Iterator[PerturbedBatch]:
        """Yield every input once. An image that already meets the criterion is returned unchanged."""
        jpeg = self.settings.survive == "jpeg"
        for indices in self._batch_indices:
            originals = self._load_images(indices)
            result = PerturbedBatch(indices, originals, list(originals), [[] for _ in indices])
            if rows := [row for row, index in enumerate(indices) if jpeg or not self.is_initially_met[index]]:
                batch = PerturbationBatch(self._module, [originals[row] for row in rows], self._input_size, jpeg)
                criterion = self._add_noise_margins(self.criterion[[indices[row] for row in rows]], batch)
                images = batch.render_images(self._perturbation(batch, criterion, self.settings))
                for row, image, trace in zip(rows, images, batch.traces, strict=True):
                    result.images[row], result.traces[row] = image, trace
            yield result

    def _add_noise_margins(self, criterion: AttackCriterion, batch: PerturbationBatch) -> AttackCriterion:
        """At the decision boundary a stochastic model is fooled on half of its calls, so require a larger margin."""
        if not self.model.is_stochastic:
            return criterion
        calls = sample_logits(self.model, preprocess_images(batch.originals, self._input_size)[0])
        margins = torch.stack([criterion.compute_margin(logits) for logits in calls])
        return replace(criterion, required_margins=NOISE_MARGIN * margins.std(0))


def _has_gradient(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return whether the log-odds of the predicted class have a nonzero gradient, for each input."""
    logits = module(inputs.requires_grad_())
    no_gradient = inputs.new_zeros(len(inputs), dtype=torch.bool)
    if not logits.requires_grad:
        return no_gradient
    try:
        return compute_gradient(compute_log_odds(logits, logits.argmax(1)), inputs).flatten(1).any(1)
    except RuntimeError as error:
        if "is not implemented" not in str(error):  # as for floor division, which has no derivative
            raise
        return no_gradient
