"""Stage I: the reduction of each observation to its latents, independently of θ."""

from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.calibration.response import ObservationModel

_CHUNK_ELEMENT_COUNT = 2**22  # of the Jacobian held at once


class ObservationLinearization(NamedTuple):
    """The linearised residuals: `directions @ (values - jacobian @ step)` plus an orthogonal part.

    Attributes:
        z: The latents `(n, Z)` at which they are linearised.
        values: The projected residuals `(B, n, R)`.
        jacobian: The projected Jacobian J `(B, n, R, K)`. Under noise of variance λ, the latents'
            covariance is λ(JᵀJ)⁻¹.
        residual_sum_squares: The orthogonal part's sum of squares `(B,)`.
        directions: The orthonormal basis `(B, n, M, R)`, which is large and kept only on request.
    """

    z: Tensor
    values: Tensor
    jacobian: Tensor
    residual_sum_squares: Tensor
    directions: Tensor | None

    def predict_sum_of_squares(self, steps: Tensor) -> Tensor:
        """Return the linearised sum of squares `(B,)` after `steps` `(B, n, K)`."""
        residuals = self.values - (self.jacobian @ steps[..., None])[..., 0]
        return self.residual_sum_squares + residuals.square().sum((1, 2))


def linearize_observations(
    response: ObservationModel, z: Tensor, keep_directions: bool
) -> ObservationLinearization:
    """Linearise each observation at its latents `z` `(n, Z)`, and reduce it to R values."""
    blocks, count, size = response.weights.shape
    rank = min(size, response.free.shape[1])
    step, parts = max(1, _CHUNK_ELEMENT_COUNT // (blocks * size * response.free.shape[1])), []
    for first in range(0, count, step):
        rows = slice(first, first + step)
        residuals, jacobian = response.select_observations(rows).linearize(z[rows])
        eigenvalues, eigenvectors = (
            part[..., -rank:] for part in torch.linalg.eigh(jacobian.mT @ jacobian)
        )
        is_observed = eigenvalues > 1e-11 * eigenvalues[..., -1:]
        singular_values = eigenvalues.where(is_observed, 1).sqrt()[..., None, :]
        eigenvectors = eigenvectors * is_observed[..., None, :]
        values = (residuals[..., None, :] @ jacobian @ (eigenvectors / singular_values))[..., 0, :]
        residual_sum_squares = residuals.square().sum(2) - values.square().sum(2)
        directions = (
            jacobian @ (eigenvectors / singular_values) if keep_directions else residuals[..., :0]
        )
        parts.append(
            (values, (eigenvectors * singular_values).mT, residual_sum_squares, directions)
        )
    values, reduced_jacobian, residual_sum_squares, directions = (
        torch.cat(each, 1) for each in zip(*parts, strict=True)
    )
    return ObservationLinearization(
        z,
        values,
        reduced_jacobian,
        residual_sum_squares.sum(1).clamp_min(0),
        directions if keep_directions else None,
    )
