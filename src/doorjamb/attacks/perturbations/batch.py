"""A batch of images of any sizes, and the differentiable path from their perturbations to the model's output."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from doorjamb.core.results.perturb import Iteration
from doorjamb.core.similarity import SSIM_WINDOW_SIZE, SeparableFilter, build_window_matrix
from doorjamb.evaluation.perturbation import preprocess_images
from doorjamb.models.classifier import to_float_tensor
from doorjamb.models.model import get_module_device
from doorjamb.utils.image_io import resize_to_array

WORKING_SIDE = 96  # raised to the model's input side if that is larger; the model cannot resolve finer changes
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_working_size(image_size: tuple[int, ...], input_size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        min(image_side, max(WORKING_SIDE, input_side, SSIM_WINDOW_SIZE))
        for image_side, input_side in zip(image_size, input_size, strict=True)
    )


class PerturbationBatch:
    """The images that a perturbation method receives, and the path from their perturbed versions to the logits.

    If an original is larger than its working size, the perturbation is upsampled and added to it.

    Attributes
    ----------
    clean : torch.Tensor
        The originals at their working size, in [0, 1], padded to one shape [images, 3, height, width].
    mask : torch.Tensor
        0 in the padding and 1 elsewhere, with shape [images, 1, height, width].
    """

    def __init__(
        self, module: nn.Module, originals: Sequence[Image.Image], input_size: tuple[int, ...], jpeg: bool = False
    ) -> None:
        self.module, self.originals, self.input_size, self.jpeg = module, originals, input_size, jpeg
        self.device = get_module_device(module)
        image_sizes = [original.size[::-1] for original in originals]
        self._working_sizes = [compute_working_size(size, input_size) for size in image_sizes]
        self._needs_resize = any(size != tuple(input_size) for size in image_sizes)
        self.is_upsampled = image_sizes != self._working_sizes
        padded_size = np.max(self._working_sizes, 0)
        clean = np.zeros((len(originals), 3, *padded_size), np.uint8)
        mask = np.zeros((len(originals), 1, *padded_size), np.float32)
        for row, (original, (height, width)) in enumerate(zip(originals, self._working_sizes, strict=True)):
            clean[row, :, :height, :width] = resize_to_array(original, (height, width))
            mask[row, :, :height, :width] = 1
        self.clean, self.mask = to_float_tensor(clean, self.device), torch.from_numpy(mask).to(self.device)
        self.window = self._build_filter([list(map(build_window_matrix, size)) for size in self._working_sizes])
        self._resize_filter = self._build_filter(
            [
                list(map(_build_resize_matrix, working_size, image_size, input_size, strict=True))
                for working_size, image_size in zip(self._working_sizes, image_sizes, strict=True)
            ]
        )
        self._clean_inputs = to_float_tensor(preprocess_images(originals, input_size)[0], self.device)
        self.traces: list[list[Iteration]] = [[] for _ in originals]

    def _build_filter(self, matrix_pairs: list[list[Tensor]]) -> SeparableFilter:
        """Combine each image's row and column matrices into one filter."""
        if all(matrix is first for pair in matrix_pairs for matrix, first in zip(pair, matrix_pairs[0], strict=True)):
            return SeparableFilter(*(matrix.float().to(self.device) for matrix in matrix_pairs[0]))
        stacks = []
        for matrices in zip(*matrix_pairs, strict=True):
            height, width = np.max([matrix.shape for matrix in matrices], 0)
            padded = [
                functional.pad(matrix, (0, width - matrix.shape[1], 0, height - matrix.shape[0])) for matrix in matrices
            ]
            stacks.append(torch.stack(padded)[:, None].float().to(self.device))
        return SeparableFilter(*stacks)

    def compute_inputs(self, images: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the unrounded model inputs for perturbed `images`, which are these `rows` of the batch."""
        if not self._needs_resize:
            return images
        resize = self._resize_filter
        if resize.rows.dim() > 2:
            resize = SeparableFilter(resize.rows[rows], resize.columns[rows])
        return self._clean_inputs[rows] + resize(images - self.clean[rows])

    def compute_logits(self, images: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the model's differentiable logits for perturbed `images`, which are these `rows` of the batch."""
        return self.module(self.compute_inputs(images, rows))

    def compute_saved_inputs(self, images: Tensor) -> Tensor:
        """Return the exact model inputs after `images` are saved, [versions, N, 3, height, width].

        The gradient is that of `compute_inputs`: rounding counts as the identity, and JPEG as a blur of the chroma.
        """
        inputs = self.compute_inputs(images)
        if not self._needs_resize and not self.jpeg:
            return (inputs + (inputs.mul(255).round() / 255 - inputs).detach())[None]
        exact = preprocess_images(self.render_images(images), self.input_size, self.jpeg)
        smooth = torch.stack([inputs, self.compute_inputs(self._blur_chroma(images))]) if self.jpeg else inputs[None]
        return to_float_tensor(exact, self.device) + (smooth - smooth.detach())

    def _blur_chroma(self, images: Tensor) -> Tensor:
        luma = (images * images.new_tensor(LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
        return images if self.is_upsampled else luma + self.window(images - luma)

    def render_images(self, images: Tensor) -> list[Image.Image]:
        """Return the perturbed `images` in 8 bits, each at the size of its original."""
        deltas, rendered = ((images.detach() - self.clean) * 255).cpu(), []
        for original, delta, (height, width) in zip(self.originals, deltas, self._working_sizes, strict=True):
            channels = []
            for channel, channel_delta in zip(original.split(), delta[:, :height, :width].numpy(), strict=True):
                upsampled = np.asarray(Image.fromarray(channel_delta).resize(original.size, Image.Resampling.BICUBIC))
                channels.append(Image.fromarray(np.rint(upsampled + np.asarray(channel)).clip(0, 255).astype(np.uint8)))
            rendered.append(Image.merge("RGB", channels))
        return rendered


@lru_cache(maxsize=1024)
def _build_resize_matrix(working_side: int, image_side: int, input_side: int) -> Tensor:
    """Return the matrix that resizes one axis from `working_side` to `image_side` and then to `input_side`."""
    impulses = Image.fromarray(np.eye(working_side, dtype=np.float32))
    for side in (image_side, input_side):
        impulses = impulses.resize((working_side, side), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(impulses))


def compute_gradient(values: Tensor, images: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Return the gradient of each image's value with respect to that image, with non-finite entries set to 0."""
    (gradient,) = torch.autograd.grad(values.sum(), images, retain_graph=retain_graph, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)


def compute_dot_product(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot product of each pair of images, with a shape that broadcasts against images."""
    return (first * second).sum((-3, -2, -1), keepdim=True)
