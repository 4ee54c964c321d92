"""Pole relocation: relaxed vector fitting (Gustavsen 2006), in Deschrijver's QR form (2008)."""

from dataclasses import replace

import torch
from torch import Tensor

from ridgeline.numerics.batching import factor_rows
from ridgeline.rational.problem import Problem, as_real, ridge_for, squares

_MAX_MIXTURE_COUNT = 6  # of many entries, which are enough to place the poles
_STALL_RATIO = 0.9  # a step that leaves more of the loss than this is the last


def spread_poles(problem: Problem, order: int) -> Tensor:
    """θ (B, n) of resonances that are spread like the samples, however those are spaced."""
    sections, omega = problem.sections, problem.omega
    count, single = divmod(order, sections.poles_each)
    edges = omega.quantile(torch.linspace(0, 1, count + 1, dtype=omega.dtype, device=omega.device))
    pairs = sections.resonances((edges[1:] + edges[:-1]) / 2, edges.diff() / 8).flatten()
    return torch.cat([pairs, omega[len(omega) // 2].log().expand(single)]).expand(len(problem), -1)


def _compress_entries(problem: Problem) -> Problem:
    """The leading real mixtures of each group's entries, which have the same poles."""
    if problem.data.shape[2] <= _MAX_MIXTURE_COUNT:
        return problem
    real = as_real(problem.data)
    mixtures = torch.linalg.eigh(real @ real.mT).eigenvectors[..., -_MAX_MIXTURE_COUNT:]
    return replace(problem, data=torch.view_as_complex((mixtures.mT @ real).unflatten(-1, (-1, 2))))


def _build_relocation_system(
    problem: Problem, theta: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss at θ, R for the coefficients of σ in ‖σ·data − best fit‖, and σ's mean value."""
    size = theta.shape[-1]
    basis, inverse = problem.basis(theta)
    terms = torch.stack([inverse, inverse * problem.turn], -2).flatten(2, 3)[:, :, :size]
    terms = torch.cat([terms, problem.constant.expand(len(theta), 1, -1, -1)], 2)
    products = as_real(terms[:, :, :, None] * problem.data[:, :, None])
    left = problem.project(basis, ridge).split(products.flatten(2, 3))[1]
    left = left.view(products.shape).transpose(1, 2).flatten(2)
    mean = terms[:, 0, :, : -problem.padding(size)].sum(-1, keepdim=True).real
    return squares(left[:, -1]), factor_rows(left, "r")[1], mean


def _solve_relocated_poles(
    problem: Problem, theta: Tensor, triangle: Tensor, mean: Tensor
) -> Tensor:
    """The zeros of the σ that leaves least, among those whose mean real part is 1."""
    size, diagonal = theta.shape[-1], triangle.diagonal(dim1=-2, dim2=-1)
    min_diagonal = 1e-16 * diagonal.abs().amax(-1, keepdim=True) + 1e-100
    diagonal.copy_(torch.where(diagonal.abs() < min_diagonal, min_diagonal, diagonal))
    sigma = torch.cholesky_solve(mean, triangle, upper=True)[..., 0]
    sections = problem.sections
    return sections.of_poles(sections.zeros(theta, sigma[:, :size], sigma[:, size:].flip(1)))


def relocate(
    problem: Problem, theta: Tensor, steps: int, loss_threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """The best θ on the way, and its loss. Each member stops when its loss no longer falls."""
    full_problem, problem = problem, _compress_entries(problem).padded(theta.shape[-1])
    member = torch.arange(len(theta), device=theta.device)
    best, best_loss = theta.clone(), theta.new_full((len(theta),), full_problem.energy)
    previous_loss = torch.full_like(best_loss, torch.inf)
    rows = (theta.shape[-1] + 1) * (problem.data.shape[2] + 1)
    for step in range(steps + 1):
        ridge = ridge_for(1e-4 * best_loss[member], full_problem)
        loss, left, mean = problem.blockwise(_build_relocation_system, rows, theta, ridge)
        is_better = loss < best_loss[member]
        best[member] = torch.where(is_better[:, None], theta, best[member])
        best_loss[member] = torch.where(is_better, loss, best_loss[member])
        is_active = ((loss < _STALL_RATIO * previous_loss) | (step < 2)) & (loss > loss_threshold)
        remaining = int(is_active.sum()) * (step < steps)
        if not remaining:
            break
        if remaining < len(member):
            problem, state = problem[is_active], (member, theta, loss_threshold, loss, left, mean)
            member, theta, loss_threshold, loss, left, mean = (part[is_active] for part in state)
        theta, previous_loss = _solve_relocated_poles(problem, theta, left, mean), loss
    return best, best_loss
