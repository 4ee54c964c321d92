"""Gradients of a fit with respect to its data, by the implicit function theorem.

At the optimum the loss's gradient g in the poles and delays vanishes, so they move with the data
by −H⁻¹ ∂g. One Newton step with a constant H has exactly that derivative, but not the second.
"""

import torch
from torch import Tensor

from ridgeline.numerics.autograd import restrict_to_first_order
from ridgeline.rational.pole_search import residual_of
from ridgeline.rational.problem import Problem
from ridgeline.rational.search import Trial

_MAX_STEP = 1e-3


def differentiable(problem: Problem, trial: Trial) -> Trial:
    """The polished `trial`, as a function of the problem's data."""
    size, problem = trial.theta.shape[-1], problem.conjugated(trial.conjugated)
    point = torch.cat([trial.theta, trial.delays], -1).requires_grad_()
    residual = residual_of(problem.advanced(point[:, size:]), point[:, :size], trial.ridge)[0]
    loss = torch.view_as_real(residual).square().sum()
    (gradient,) = torch.autograd.grad(loss, point, create_graph=True)
    rows = [torch.autograd.grad(g.sum(), point, retain_graph=True)[0] for g in gradient.unbind(-1)]
    hessian = torch.stack(rows, 1).nan_to_num(0, 0, 0)

    # A parameter that the loss still presses on rests on a bound, and does not follow the data.
    scale = hessian.diagonal(dim1=-2, dim2=-1).abs().clamp_min(1e-200).rsqrt()
    noise = trial.loss.sqrt() + 1e-6 * problem.energy**0.5
    free = (scale * gradient).abs() < 1e-3 * noise[:, None]
    free[:, size:] &= trial.delays > 0
    scale = free * scale
    scaled = scale[:, :, None] * hessian * scale[:, None]
    inverse = torch.linalg.pinv(scaled, rtol=1e-12, hermitian=True)
    step: Tensor = scale * (inverse @ (scale * gradient)[..., None])[..., 0]
    is_too_long = step.abs().amax(-1, keepdim=True) > _MAX_STEP
    moved = restrict_to_first_order(point.detach() - (step - is_too_long * step.detach()))
    return trial._replace(theta=moved[:, :size], delays=moved[:, size:])
