"""WaNet (Nguyen and Tran, 2021): a fixed, smooth displacement of the pixels."""

from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat
from scipy import ndimage, sparse

from doorjamb.core.trigger_kinds.base import KindContext, TriggerKind, select_channels


class Warp(TriggerKind):
    """Resamples the image along a cubic interpolation of random displacements at `grid_size`² control points.

    Parameters
    ----------
    strength
        The paper's s. The mean displacement of a control point along each axis is about `strength` / 2 pixels.
    grid_size
        The paper's k: the number of control points along each side.
    """

    def __init__(
        self,
        context: KindContext,
        strength: Annotated[FiniteFloat, Field(gt=0)] = 0.5,
        grid_size: Annotated[int, Field(ge=2, le=256)] = 4,
    ) -> None:
        super().__init__(context)
        self._strength, self._grid_size = strength, grid_size
        size = np.array(context.get_image_size())
        control_points = 2 * context.rng.random((2, grid_size, grid_size)) - 1
        control_points /= np.abs(control_points).mean()
        field = np.array([ndimage.zoom(axis, size / grid_size, order=3, mode="nearest") for axis in control_points])
        sides = size[:, None, None]
        # The paper divides by the side in coordinates that run from -1 to 1.
        displacements = field * strength / sides * (sides - 1) / 2
        self.source_coordinates = (np.indices(context.get_image_size()) + displacements).clip(0, sides - 1)
        self._resampling_matrix = _build_bilinear_matrix(self.source_coordinates)

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        warped = batch.astype(np.result_type(batch.dtype, np.float32))
        channels = select_channels(warped, self.context.settings, self.context.inputs)
        pixels = channels.reshape(-1, self._resampling_matrix.shape[1])
        channels[...] = (self._resampling_matrix @ pixels.T).T.reshape(channels.shape)
        return warped

    def describe(self) -> str:
        return f"a warp of strength {self._strength:g} on {self._grid_size}×{self._grid_size} control points"


def _build_bilinear_matrix(coordinates: np.ndarray) -> sparse.csr_array:
    """Return the matrix that samples a flattened image at `coordinates` [2, height, width]."""
    size, points = coordinates.shape[1:], coordinates.reshape(2, -1)
    corners = np.floor(points).astype(int) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
    weights = (1 - np.abs(points - corners)).prod(1)
    columns = np.ravel_multi_index(tuple(corners.swapaxes(0, 1)), size, mode="clip")
    rows = np.broadcast_to(np.arange(points.shape[1]), columns.shape)
    return sparse.csr_array((weights.ravel().astype(np.float32), (rows.ravel(), columns.ravel())), (rows.shape[1],) * 2)
