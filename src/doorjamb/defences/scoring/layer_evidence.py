"""Measurements of whether a trigger works through what a classifier learnt from clean images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.defences.layers import LayerCall, find_deciding_layers, record_layers
from doorjamb.defences.scoring.layer_readout import ConvolutionReadout, solve_ridge, unfold_inputs
from doorjamb.defences.search import Workspace
from doorjamb.defences.trigger_families.signed_masks import SignedMasks, apply_signed_masks
from doorjamb.evaluation.attack_criterion import compute_log_odds

MAX_LAYERS, CLEAN_IMAGES, CLEAN_POSITIONS, CLASS_IMAGES = 6, 160, 6000, 10


class LayerEvidence:
    """Each measurement is a mean over layers, or NaN if the network has no layer to which it applies.

    - `unexplained`: the fraction of the target's gain that passes through directions which clean inputs do not span.
    - `dissimilarity`: the negative cosine between the channels that carry the gain and those of the target's images.
    - `imprint`: the match of the convolutions with what training on the trigger would have added.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.suspect = suspect = workspace.suspect
        indices = find_deciding_layers(suspect, convolutions=True)
        positions = np.linspace(0, len(indices) - 1, min(MAX_LAYERS, len(indices))).round().astype(int)
        self._indices = [indices[position] for position in positions]
        layers = self._collect_clean_layers()
        self._residual_weights = [_compute_residual_weight(layer) for layer in layers]
        self._readouts = [None if layer.convolution is None else ConvolutionReadout(layer) for layer in layers]
        self._class_means: dict[int, list[Tensor]] = {}

    def _record_layers(self, batch: np.ndarray | Tensor) -> tuple[Tensor, list[LayerCall]]:
        outputs, layers = record_layers(self.suspect, batch, convolutions=True)
        return outputs, [layers[index] for index in self._indices]

    @torch.no_grad()
    def _collect_clean_layers(self) -> list[LayerCall]:
        images, inputs = self.suspect.clean[:CLEAN_IMAGES], [list[Tensor]() for _ in self._indices]
        for part in self.suspect.split_batches(len(images), 4):
            layers = self._record_layers(images[part])[1]
            for layer, parts in zip(layers, inputs, strict=True):
                count = max(2, CLEAN_POSITIONS // layer.inputs[0, 0].numel())
                parts.append(layer.inputs[: max(0, count - part.start)].clone())
        return [replace(layer, inputs=torch.cat(parts)) for layer, parts in zip(layers, inputs, strict=True)]

    @torch.no_grad()
    def _get_class_means(self, label: int) -> list[Tensor]:
        """Return each layer's mean input on the most confident images of the class, or NaN if it has none."""
        if label not in self._class_means:
            indices = np.flatnonzero(self.suspect.labels == label)
            log_odds = compute_log_odds(torch.from_numpy(self.suspect.clean_outputs[indices]), torch.tensor(label))
            images = self.suspect.clean[indices[np.argsort(-log_odds.numpy())[:CLASS_IMAGES]]]
            layers = self._record_layers(images if len(images) else self.suspect.clean[:1])[1]
            self._class_means[label] = [layer.inputs[: len(images)].mean(0) for layer in layers]
        return self._class_means[label]

    def measure_masks(self, masks: SignedMasks, image_count: int) -> dict[str, np.ndarray]:
        """Return the measurements, the mean `log_odds` of the target and the `success_rate`, for each mask."""
        indices = masks.sample_indices(image_count)
        parts = [self._measure_batch(masks[part], indices[part]) for part in masks.split_batches(indices)]
        return {name: torch.cat([part[name] for part in parts]).float().cpu().numpy() for name in parts[0]}

    @torch.no_grad()
    def _measure_batch(self, masks: SignedMasks, indices: np.ndarray) -> dict[str, Tensor]:
        shape, clean = indices.shape, torch.from_numpy(self.suspect.clean[indices]).to(masks.values)
        triggered = apply_signed_masks(clean, masks.values[:, None])
        clean_layers = self._record_layers(clean.flatten(0, 1))[1]
        outputs, triggered_layers = self._record_layers(triggered.flatten(0, 1))
        log_odds = masks.select_log_odds(outputs.unflatten(0, shape))
        gradients = self._compute_gradients(masks, clean.lerp(triggered, 0.5))
        class_means = [self._get_class_means(int(target)) for target in masks.targets]
        values: dict[str, list[Tensor]] = {"unexplained": [], "dissimilarity": [], "imprint": []}
        for index, (layer, (input_gradient, output_gradient)) in enumerate(zip(clean_layers, gradients, strict=True)):
            changes = triggered_layers[index].inputs - layer.inputs
            residual_gain, gain = (
                (_apply_weight(layer, weight, changes).unflatten(0, shape) * output_gradient).flatten(1).sum(1)
                for weight in (self._residual_weights[index], layer.weight)
            )
            values["unexplained"].append((residual_gain / gain).clamp(-0.5, 1.5))
            mean_change = changes.unflatten(0, shape).mean(1)
            if index:  # the first layer's channels are colours
                target_means = torch.stack([means[index] for means in class_means])
                natural_change = target_means - layer.inputs.unflatten(0, shape).mean(1)
                channel_gains = (
                    (change * input_gradient.mean(1)).reshape(*change.shape[:2], -1).sum(2)
                    for change in (mean_change, natural_change)
                )
                values["dissimilarity"].append(-functional.cosine_similarity(*channel_gains))
            if readout := self._readouts[index]:
                values["imprint"].append(readout.compute_match(mean_change, output_gradient))
        missing = torch.full_like(log_odds[:, 0], torch.nan)
        means = {name: torch.stack([missing, *layers]).nanmean(0) for name, layers in values.items()}
        return means | {"log_odds": log_odds.mean(1), "success_rate": (log_odds > 0).float().mean(1)}

    @torch.enable_grad()
    def _compute_gradients(self, masks: SignedMasks, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the gradient of the target's log-odds on each layer's input and output, as [masks, images, ...]."""
        if not self._indices:
            return []
        outputs, layers = self._record_layers(images.flatten(0, 1).requires_grad_())
        log_odds = masks.select_log_odds(outputs.unflatten(0, images.shape[:2]))
        tensors = [tensor for layer in layers for tensor in (layer.inputs, layer.outputs)]
        gradients = [each.unflatten(0, images.shape[:2]) for each in torch.autograd.grad(log_odds.sum(), tensors)]
        return list(zip(gradients[::2], gradients[1::2], strict=True))


def _apply_weight(layer: LayerCall, weight: Tensor, inputs: Tensor) -> Tensor:
    return inputs @ weight.T if layer.convolution is None else functional.conv2d(inputs, weight, **layer.convolution)


@torch.no_grad()
def _compute_residual_weight(layer: LayerCall) -> Tensor:
    """Return the weight minus its ridge regression on the layer's clean inputs. The ridge is the mean eigenvalue."""
    samples = layer.inputs if layer.convolution is None else unfold_inputs(layer)
    samples = samples - samples.mean(0)
    samples /= (samples.square().sum() / min(samples.shape)).sqrt() + 1e-12
    return solve_ridge(samples, layer.weight.flatten(1).T).T.reshape(layer.weight.shape)
