"""Gradient ascent on patches: at all positions at once, and then within single boxes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.defences.base import Suspect
from doorjamb.defences.trigger_families.signed_masks import SignedMasks

BOX_FRACTION, TILE_FRACTION = 0.125, 0.19  # of the image's shorter side
REFERENCE_SIDE = 32  # a larger image has coarser patches, so that a patch has as many free values
MOSAIC_STEPS, MOSAIC_IMAGES = 10, 6


def scale_length(suspect: Suspect, fraction: float) -> int:
    side = min(suspect.inputs.chw[1:])
    return min(side, max(2, round(fraction * side)))


def optimize_mosaics(masks: SignedMasks) -> tuple[SignedMasks, Tensor]:
    """Return masks that hold a patch at every position, and each box's contribution [masks, top, left] to the log-odds.

    At each step, every image receives a different random subset of a mask's tiles.
    """
    suspect, tile = masks.suspect, scale_length(masks.suspect, TILE_FRACTION)
    momentum, contributions = torch.zeros_like(masks.values), torch.zeros_like(masks.values[:, 0])
    for step, step_size in enumerate(np.linspace(0.8, 0.4, MOSAIC_STEPS)):
        rows, columns = ((np.arange(side) + suspect.rng.integers(tile)) // tile for side in suspect.inputs.chw[1:])
        assignments = suspect.rng.integers(MOSAIC_IMAGES, size=(rows[-1] + 1, columns[-1] + 1))[np.ix_(rows, columns)]
        visibility = torch.from_numpy(assignments == np.arange(MOSAIC_IMAGES)[:, None, None, None]).to(masks.values)
        gradients = masks.compute_log_odds_gradients(visibility)
        if step >= MOSAIC_STEPS // 3:
            contributions += (gradients * masks.values).sum(1)
        momentum = 0.7 * momentum + _coarsen_gradients(gradients)
        masks = masks.replace_values((masks.values + step_size * momentum.sign()).clamp(-1, 1))
    return masks, average_boxes(suspect, contributions)


def average_boxes(suspect: Suspect, maps: Tensor) -> Tensor:
    """Return the mean of `maps` [count, height, width] in the box at each position."""
    side = scale_length(suspect, BOX_FRACTION)
    return functional.avg_pool2d(functional.avg_pool2d(maps, (side, 1), 1), (1, side), 1)


def select_boxes(suspect: Suspect, score_maps: list[Tensor]) -> Tensor:
    """Return supports [maps × count, 1, height, width]: the best box of each map that overlaps none before it."""
    side = scale_length(suspect, BOX_FRACTION)
    supports = torch.zeros(len(score_maps), len(score_maps[0]), *suspect.inputs.chw[1:], device=suspect.device)
    for index, scores in enumerate(score_maps):
        scores = scores.masked_fill(average_boxes(suspect, supports.sum(0)) > 0, -torch.inf)
        for support, position in zip(supports[index], scores.flatten(1).argmax(1).tolist(), strict=True):
            top, left = divmod(position, scores.shape[2])
            support[top : top + side, left : left + side] = 1
    return supports.flatten(0, 1)[:, None]


def optimize_patches(masks: SignedMasks, supports: Tensor, image_count: int) -> SignedMasks:
    masks, momentum = masks.replace_values(masks.values * supports), torch.zeros_like(masks.values)
    for step_size in np.linspace(0.8, 0.2, 6):
        momentum = 0.5 * momentum + _coarsen_gradients(masks.compute_gradients(image_count)[0])
        masks = masks.replace_values((masks.values + step_size * supports * momentum.sign()).clamp(-1, 1))
    return masks


def _coarsen_gradients(gradients: Tensor) -> Tensor:
    if (cell := min(gradients.shape[2:]) // REFERENCE_SIDE) <= 1:
        return gradients
    return functional.interpolate(functional.avg_pool2d(gradients, cell, ceil_mode=True), gradients.shape[2:])
