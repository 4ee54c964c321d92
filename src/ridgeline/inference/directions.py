"""The directions that matter, and how many there are, read off the fitted surrogate."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.randomness import create_generator, resample
from ridgeline.inference.stacking import StackingResult
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.models.refinement import Evaluation, LatentProcess

_SAMPLE_COUNT = 256
_REPORTED_DIRECTION_COUNT = 12  # leading directions that are kept for display
# An error of 1% of the spread: below it, further directions of a noise-free output do not count.
_NEGLIGIBLE_VARIANCE = 1e-4


class Directions(NamedTuple):
    """The active subspace of one output. Errors are RMSE over the output's spread."""

    projection: Tensor  # (D, d)
    leading: Tensor  # (D, k): the first few directions, whether active or not
    activity: Tensor  # (k,): their fractions of the mean squared gradient
    dims: Tensor  # (m,): the dimensions that were tried
    errors: Tensor  # (m,): with only that many directions known
    full_error: Tensor  # (): with all inputs known
    error_limit: Tensor  # (): one standard error above that


def _estimate_residual_variance(
    x: Tensor, function: Callable[[Tensor], Tensor], points: Tensor, basis: Tensor
) -> Tensor:
    """The variance of the function that remains once the active variables are known.

    Each point is paired with a copy of another, moved along the inputs' regression on the active
    variables until it shares them; so correlated inputs stay among the runs.
    """
    active = x @ basis
    regression = torch.linalg.pinv(active.mT @ active, hermitian=True) @ (active.mT @ x)
    others = points.roll(1, 0)
    moved = others + (points - others) @ basis @ regression
    return 0.5 * (function(moved) - function(points)).square().mean()


def _compute_evidence_weights(stack: StackingResult) -> Tensor:
    """The members' weights, tilted by their evidence per run.

    A member with far less evidence can still cancel some error, but its directions are noise.
    """
    losses = stack.weights.new_tensor([member.loss for member in stack.members])
    return torch.softmax(stack.weights.log() - losses / (0.1 * len(stack.residuals)), 0)


def _generate_dimensions(inputs: int) -> Iterator[int]:
    """Every dimension up to twelve, then steps of a fifth, and last all inputs."""
    count = 1
    while count < inputs:
        yield count
        count += 1 if count < _REPORTED_DIRECTION_COUNT else count // 5
    yield inputs


def principal_directions(gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues (D,) and vectors of the mean outer product of `gradients`, largest first."""
    values, basis = torch.linalg.eigh(gradients.mT @ gradients / len(gradients))
    return values.flip(-1).clamp_min(0), _normalize_signs(basis.flip(-1))


def _normalize_signs(basis: Tensor) -> Tensor:
    return basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()


def find_directions(
    blend: StackedEnsemble,
    stack: StackingResult,
    dim: int | None,
    seed: int,
    subspace: Tensor | None = None,
    gradients: Tensor | None = None,
) -> Directions:
    """Rank directions by the mean squared gradient, and keep `dim` of them, or the `subspace`.

    For None, keep the fewest that predict within one standard error of all inputs, judged by the
    ensemble's leave-one-out residuals. The `gradients` are by default the surrogate's.
    """
    x, warp = blend.x, blend.warp
    pairs = list(zip(_compute_evidence_weights(stack), blend.posteriors, strict=True))

    def compute_response(points: Tensor) -> Tensor:
        means = torch.stack([weight * posterior.mean(points) for weight, posterior in pairs])
        return warp.decode(means.sum(0)) / warp.span

    if gradients is None:
        gradients = torch.stack([weight * each.gradients() for weight, each in pairs]).sum(0)
    eigenvalues, basis = principal_directions(gradients)
    if subspace is not None:  # rotated within itself, so that a flat direction is not lost
        dim = subspace.shape[1]
        rotated = subspace @ principal_directions(gradients @ subspace)[1]
        basis = _normalize_signs(torch.linalg.qr(torch.cat([rotated, basis[:, dim:]], 1))[0])

    variance = (blend.y / warp.span).var(correction=0)
    squares = (
        (warp.decode(warp.targets - stack.residuals) - blend.y) / warp.span
    ).square() / variance
    full = squares.mean()
    limit = full + (squares.std() / len(x) ** 0.5).clamp_min(_NEGLIGIBLE_VARIANCE)
    points = resample(x, _SAMPLE_COUNT, create_generator(seed))
    errors: dict[int, Tensor] = {}
    for count in _generate_dimensions(x.shape[1]):
        errors[count] = (
            full
            + _estimate_residual_variance(x, compute_response, points, basis[:, :count]) / variance
        )
        if dim is None and errors[count] <= limit:
            dim = count
        if dim is not None and count >= dim + 2:
            break
    return Directions(
        basis[:, :dim],
        basis[:, :_REPORTED_DIRECTION_COUNT],
        (eigenvalues / eigenvalues.sum().clamp_min(1e-300))[:_REPORTED_DIRECTION_COUNT],
        torch.tensor(list(errors), device=x.device),
        torch.stack(list(errors.values())).sqrt(),
        full.sqrt(),
        limit.sqrt(),
    )


def slopes_of[E: Evaluation](process: LatentProcess[E]) -> Tensor:
    """The gradients of a process's mean at some of its runs."""
    with torch.enable_grad():
        x = process.x[:: 1 + len(process.x) // 1000].clone().requires_grad_()
        return torch.autograd.grad(process.mean(x).sum(), x)[0]


def redirected[E: Evaluation](found: Directions, process: LatentProcess[E]) -> Directions:
    """As many directions, read off a better process."""
    eigenvalues, basis = principal_directions(slopes_of(process))
    activity = (eigenvalues / eigenvalues.sum().clamp_min(1e-300))[:_REPORTED_DIRECTION_COUNT]
    projection = basis[:, : found.projection.shape[1]]
    return found._replace(
        projection=projection, leading=basis[:, :_REPORTED_DIRECTION_COUNT], activity=activity
    )


def no_directions(x: Tensor) -> Directions:
    """For a constant output."""
    none, empty, zero = x.new_zeros(x.shape[1], 0), x.new_zeros(0), x.new_zeros(())
    return Directions(none, none, empty, empty.long(), empty, zero, zero)
