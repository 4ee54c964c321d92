"""The least-squares polish of poles and delays, by variable projection.

The residues are eliminated, and the Jacobian is Kaufman's (1975). A section's derivatives lie in
the span of φ/q whatever the entry, so JᵀJ costs no more for sixteen ports than for one.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.numerics.least_squares import Linearised, Minimum, levenberg_marquardt
from ridgeline.rational.problem import Problem, as_real, ridge_for, squares

_MAX_POLE_RATIO = 30.0  # times the top of the band


def linearise(
    problem: Problem, ridge: Tensor, theta: Tensor, delays: Tensor | None = None
) -> Linearised:
    """In θ and then the delays, if there are any, for a padded problem."""
    size, entries = theta.shape[-1], problem.data.shape[2]
    data = problem.data if delays is None else problem.advanced(delays).data
    basis, inverse = problem.basis(theta)
    slopes = basis[:, :, :size] * inverse.repeat_interleave(2, 2)[:, :, :size]
    parts = [slopes, data] if delays is None else [slopes, data, data * (1j * problem.omega)]
    projection = problem.project(basis, ridge)
    along, left = projection.split(as_real(torch.cat(parts, 2)))
    residual = left[:, :, size : size + entries]
    coefficients = projection.coefficients(along[:, :, size : size + entries])[..., :size]
    products = left[:, :, :size] @ left.mT
    if size % 2:
        coefficients = pad(coefficients, (0, 1))
        products = pad(products, (0, 0, 0, 1))
    # moves[b, g, section, parameter, function, entry]
    pairs = coefficients.mT.unflatten(2, (-1, 1, 2))
    moves = problem.sections.motion(theta)[:, None] @ pairs
    shape, flat = moves.shape[:-1], moves.flatten(2, 4)
    gram = pad(products[..., :size], (0, size % 2)).view(*shape[:3], 1, 2, shape[2], 1, 2)
    curvature = ((flat @ flat.mT).view(*shape, *shape[2:]) * gram).sum((1, 4, 7))
    curvature = curvature.flatten(3).flatten(1, 2)[:, :size, :size]
    others = products[..., size:].unflatten(2, (-1, 1, 2))
    gradient = -(moves * others[..., :entries]).sum((1, 4, 5)).flatten(1)[:, :size]
    if delays is None:
        return Linearised(squares(residual), gradient, curvature)

    ports, turning = problem.ports, left[:, :, size + entries :]
    mixed = -(moves * others[..., entries:]).sum(4).movedim(1, 3).flatten(3) @ ports
    mixed = mixed.flatten(1, 2)[:, :size]
    own = (ports.mT * turning.square().sum(-1).flatten(1)[:, None]) @ ports
    return Linearised(
        squares(residual),
        torch.cat([gradient, (turning * residual).sum(-1).flatten(1) @ ports], -1),
        torch.cat([torch.cat([curvature, mixed], -1), torch.cat([mixed.mT, own], -1)], -2),
    )


def pole_bounds(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds that keep a pole from hiding between samples, or from running away.

    Least squares would narrow a spare pole onto one noisy sample, with a spike beside it. A pole
    that already lies beyond these bounds has some room left, since the data put it there.
    """
    omega, centres = problem.omega, problem.sections.centres(theta)
    gaps = omega.diff()[
        (torch.searchsorted(omega, centres.contiguous()) - 1).clamp(0, len(omega) - 2)
    ]
    beyond = (centres - centres.clamp(omega[0], omega[-1])).abs()
    low, high = problem.sections.bounds(theta, (gaps / 4).maximum(beyond / 50), _MAX_POLE_RATIO)
    return torch.where(theta < low, theta - 1, low), torch.where(theta > high, theta + 1, high)


def polish(
    problem: Problem,
    theta: Tensor,
    delays: Tensor | None,
    ridge: Tensor,
    *,
    steps: int,
    tolerance: float,
    enough: Tensor,
) -> Minimum:
    """The minimum in θ, followed by any delays. Those of a member that has none stay at zero."""
    size, padded = theta.shape[-1], problem.padded(theta.shape[-1])
    start, (low, high) = theta, pole_bounds(problem, theta)
    if delays is not None:
        start, low = torch.cat([theta, delays], -1), pad(low, (0, delays.shape[-1]))
        longest = torch.where(delays.any(-1, keepdim=True), torch.inf, delays)
        high = torch.cat([high, longest], -1)
    running, ridge = padded, ridge.clone()

    def evaluate(point: Tensor, members: Tensor) -> Linearised:
        nonlocal running
        running = running if len(members) == len(running) else padded[members]
        parts = [point] if delays is None else [point[:, :size], point[:, size:]]
        rows = 2 * size + 2 * problem.data.shape[2]
        found = Linearised(*running.blockwise(linearise, rows, ridge[members], *parts))
        ridge[members] = ridge[members].fmin(ridge_for(found.loss, problem))
        return found

    return levenberg_marquardt(
        evaluate, start, (low, high), steps=steps, tolerance=tolerance, enough=enough
    )
