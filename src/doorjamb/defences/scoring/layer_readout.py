"""Whitened views of a layer's weights, which expose what training added for inputs that clean data never has.

Training on a trigger adds an outer product to a layer: the gradient on its units, times the change that the trigger
makes to its input. Clean training cancels the part of that change which clean inputs span. So the change is whitened
by the covariance of clean inputs, sent through the weights, and compared with the gradient. For a natural weakness,
which relies on weights that clean training shaped, the two are unrelated.
"""

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.defences.layers import LayerCall

VARIANCE_FLOOR = 0.05  # as a fraction of the mean variance
DENSE_WHITENING_POWER, GRADIENT_POWER = 0.55, 0.75  # an adaptive optimizer flattens the gradient over units
CONVOLUTION_RIDGE = 0.05


def compute_whitener(covariance: Tensor, power: float) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return eigenvectors * (eigenvalues.clamp(min=0) + VARIANCE_FLOOR * eigenvalues.mean() + 1e-30) ** -power


def solve_covariance(samples: Tensor, columns: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return (R + ridge · I)⁻¹ `columns` up to a factor, for the correlation R of `samples`, and their variances."""
    centred = samples - samples.mean(0)
    variance = centred.square().mean(0)
    variance = variance + VARIANCE_FLOOR * variance.mean() + 1e-12
    scaled = centred.div_(variance.sqrt())
    scaled /= (ridge * len(scaled) * scaled.square().mean()).sqrt() + 1e-12
    return solve_ridge(scaled, columns), variance


def solve_ridge(scaled: Tensor, columns: Tensor) -> Tensor:
    """Return (`scaled`ᵀ `scaled` + I)⁻¹ `columns`."""
    if is_wide := scaled.shape[1] > len(scaled):  # Woodbury's identity keeps the cost linear in the features
        gram, right_side = scaled @ scaled.T, scaled @ columns
    else:
        gram, right_side = scaled.T @ scaled, columns
    gram.diagonal().add_(1)
    solution = torch.cholesky_solve(right_side, torch.linalg.cholesky(gram))
    return columns - scaled.T @ solution if is_wide else solution


def unfold_inputs(layer: LayerCall) -> Tensor:
    """Return a convolution's input windows as rows. They are padded only if the input is smaller than the kernel."""
    assert layer.convolution is not None
    kernel_size, input_size = layer.weight.shape[2:], layer.inputs.shape[2:]
    padding = tuple(max(0, kernel - extent) for kernel, extent in zip(kernel_size, input_size, strict=True))
    options = layer.convolution | {"padding": padding}
    return functional.unfold(layer.inputs.detach(), kernel_size, **options).mT.flatten(0, 1)


class DenseReadout:
    """For a hidden layer. Changes are [n, features] and gradients are [n, states, units]."""

    def __init__(self, weight: Tensor, clean_inputs: Tensor) -> None:
        self._whitener = compute_whitener(weight @ weight.T, DENSE_WHITENING_POWER)
        readout, self._variance = solve_covariance(clean_inputs, functional.normalize(weight, dim=0).T, 1.0)
        self._readout = readout @ self._whitener

    def project_changes(self, changes: Tensor) -> Tensor:
        return changes / (self._variance + 0.01 * changes.square()).sqrt() @ self._readout

    def project_gradients(self, gradients: Tensor) -> Tensor:
        return (gradients.sign() * gradients.abs() ** GRADIENT_POWER).mean(1) @ self._whitener

    def compute_match(self, changes: Tensor, gradients: Tensor) -> Tensor:
        return functional.cosine_similarity(self.project_changes(changes), self.project_gradients(gradients))


class HeadReadout:
    """For the output layer, which has too few units: the cosine is over its inputs instead."""

    def __init__(self, weight: Tensor, clean_inputs: Tensor) -> None:
        self._weight = weight
        self._inverse, self._variance = solve_covariance(clean_inputs, torch.eye(weight.shape[1]).to(weight), 1.0)

    def compute_match(self, changes: Tensor, gradients: Tensor) -> Tensor:
        whitened = changes / self._variance.sqrt() @ self._inverse
        return functional.cosine_similarity(whitened, gradients.mean(1) @ self._weight)


class ConvolutionReadout:
    """The cosine is over the channels at all the positions that the change reaches."""

    def __init__(self, layer: LayerCall) -> None:
        assert layer.convolution is not None
        self._options, weight = layer.convolution, layer.weight.detach()
        kernel, variance = solve_covariance(unfold_inputs(layer), weight.flatten(1).T, CONVOLUTION_RIDGE)
        self._whitener = compute_whitener(weight.flatten(1) @ weight.flatten(1).T, 0.5)
        self._kernel = (kernel / variance.sqrt()[:, None] @ self._whitener).T.reshape(weight.shape)

    def compute_match(self, changes: Tensor, gradients: Tensor) -> Tensor:
        energy = functional.conv2d(
            changes.square().sum(1, True), torch.ones_like(self._kernel[:1, :1]), **self._options
        )
        is_reached = energy > 4e-4 * energy.amax((2, 3), True)
        whitened_gradients = (gradients.mean(1) * is_reached).movedim(1, -1) @ self._whitener
        responses = functional.conv2d(changes, self._kernel, **self._options).movedim(1, -1)
        return functional.cosine_similarity(responses.flatten(1), whitened_gradients.flatten(1))
