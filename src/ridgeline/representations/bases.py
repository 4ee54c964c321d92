"""Representations that need no physics: the values themselves, splines and principal components."""

from __future__ import annotations

__lazy_modules__ = ["scipy.interpolate"]

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import InputError
from ridgeline.models.grouped_gp import GroupedGP
from ridgeline.representations.axes import Axes, anchored, group_sizes, principal
from ridgeline.representations.base import Spline, as_reals
from ridgeline.representations.component import EnsembleComponent
from ridgeline.representations.curves import Curves
from ridgeline.representations.regression import Regression

if TYPE_CHECKING:
    from ridgeline.estimators.base import SubspaceSurrogate

FEW_RUNS = 12
LEAST_VARIANCE, _MAX_ANCHORS, _MAX_ENTRIES = 1e-10, 8, 2 * 10**8


def components(curves: Curves, x: Tensor, *, logarithmic: bool = False) -> EnsembleComponent:
    axes, latents = principal(
        as_reals(curves.y.log() if logarithmic else curves.y), least=LEAST_VARIANCE
    )
    link, axes = Spline.through(
        curves.index, axes, is_complex=curves.y.is_complex(), logarithmic=logarithmic
    )
    process = GroupedGP.fit(x, latents, group_sizes(latents.shape[1]))
    return EnsembleComponent(
        "principal components" + " of the logarithm" * logarithmic, link, axes, Regression(process)
    )


def _share_kernel(part: EnsembleComponent) -> EnsembleComponent:
    """With one kernel for all latents: the first one's or a round one, of the least error."""
    original, trials = part.regression.rest, []
    size, first = original.x.shape[1], original.logs[:1]
    options = [first + first.new_tensor([k] * size + [0, 0, 0]) for k in (-0.4, 0, 0.4)]
    options += [first.new_tensor([[k / 2] * size + [0, -4, -40]]) for k in range(-4, 2) if size < 4]
    for logs in options:
        process = GroupedGP(original.x, original.y, [original.y.shape[1]], logs)
        trials.append((float((process.held_out()[0] - original.y.mT).square().sum()), process))
    best = min(trials, key=lambda pair: pair[0])[1]
    return replace(part, name=f"{part.name}, one kernel", regression=Regression(best))


def component_parts(curves: Curves, x: Tensor) -> Iterator[EnsembleComponent]:
    """A few runs cannot tell each latent's own kernel: the likelihood takes detail for noise."""
    yield _share_kernel(default_part := components(curves, x))
    if len(x) >= FEW_RUNS:
        yield default_part
        if not curves.y.is_complex() and (curves.y > 0).all():
            yield components(curves, x, logarithmic=True)


def anchors(
    curves: Curves, x: Tensor, enough: float, regressor: SubspaceSurrogate
) -> EnsembleComponent:
    axes, latents, count = anchored(as_reals(curves.y), _MAX_ANCHORS, enough)
    link, axes = Spline.through(curves.index, axes, is_complex=curves.y.is_complex())
    name = f"{count} anchor value{'s' * (count > 1)} on learned subspaces"
    return EnsembleComponent(
        name, link, axes, Regression.on_subspaces(x, latents, count, regressor)
    )


def pointwise(curves: Curves, x: Tensor) -> EnsembleComponent:
    """A process for each index, which the entries there share."""
    values, points = as_reals(curves.y), len(curves.index)
    if points * len(x) ** 2 > _MAX_ENTRIES:
        raise InputError(
            f"This model holds a matrix for each index, so indices × runs² is limited to "
            f"{_MAX_ENTRIES:,}. Thin the index, or use the default model."
        )
    origin = values.mean(0)
    process = GroupedGP.fit(x, values - origin, [values.shape[1] // points] * points)
    link = Spline.straight(curves.index, curves.y.is_complex())
    return EnsembleComponent("a process at each index", link, Axes(origin), Regression(process))


def penalised_splines(
    curves: Curves, x: Tensor, knots: int | None, penalty: float | None
) -> tuple[EnsembleComponent, float]:
    """The functional linear model, and its penalty, which by default minimises GCV.

    The penalty is on the jumps of the third derivative, that is on the knots' coefficients in the
    truncated power basis. In the Demmler-Reinsch basis the fit is a ridge regression for each
    function, and so a Gaussian process with a linear kernel.
    """
    index, (runs, points, _) = curves.index.cpu().numpy(), curves.y.shape
    degree, unit = min(3, points - 1), (index - index[0]) / np.ptp(index)
    count = min(min(points // 4, 40) if knots is None else knots, points - degree - 1)
    inner = np.interp(np.linspace(0, points - 1, count + 2), range(points), unit)
    if count > points // 2:  # the knots of the interpolant, which keep the design regular
        inner = np.r_[0, unit[np.linspace(2, points - 3, count).round().astype(int)], 1]
    knot_vector = np.pad(inner, degree, "edge")
    basis = BSpline(knot_vector, np.eye(count + degree + 1), degree)
    jumps = np.diff(basis((inner[1:] + inner[:-1]) / 2, degree), axis=0) / math.factorial(degree)
    orthonormal, triangle = np.linalg.qr(basis(unit))
    _, sizes, rotation = np.linalg.svd(
        np.r_[jumps, np.zeros((degree + 1, len(triangle)))] @ np.linalg.inv(triangle)
    )
    roughness = x.new_tensor(np.r_[sizes[:count] ** 2, np.zeros(degree + 1)])
    functions, coefficients = (
        x.new_tensor(each @ rotation.T) for each in (orthonormal, np.linalg.inv(triangle))
    )
    origin = as_reals(curves.y).mean(0).view(points, -1).mean(0)
    values = as_reals(curves.y).view(runs, points, -1) - origin
    latents = functions.mT @ values
    if penalty is None:
        penalty = _minimize_gcv(pad(x, (1, 0), value=1.0), latents, values, roughness)
    entries, logs = values.shape[2], x.new_zeros(len(roughness), x.shape[1] + 3)
    logs[:, -3], logs[:, -2] = -60, -(penalty * roughness).clamp_min(1e-6).log()
    forward = torch.kron(coefficients.mT.contiguous(), torch.eye(entries, **get_tensor_options(x)))
    link = Spline(
        x.new_tensor(index[0] + np.ptp(index) * knot_vector), degree, curves.y.is_complex()
    )
    process = GroupedGP(x, latents.flatten(1), [entries] * len(roughness), logs)
    return EnsembleComponent(
        "penalised splines", link, Axes(origin.repeat(len(roughness)), forward), Regression(process)
    ), penalty


def _minimize_gcv(design: Tensor, latents: Tensor, values: Tensor, roughness: Tensor) -> float:
    left, sizes, _ = torch.linalg.svd(design, full_matrices=False)
    energy = torch.tensordot(left.mT, latents, 1).square().sum(2)
    unexplained = (values.square().sum() - energy.sum()).clamp_min(0)
    penalties = torch.logspace(-24, 8, 321, dtype=design.dtype, device=design.device)
    shrinkage = sizes[:, None] ** 2 / (
        sizes[:, None] ** 2 + (penalties[:, None, None] * roughness).clamp_min(1e-6)
    )
    residual_fraction = 1 - shrinkage.sum((1, 2)) / values.shape[:2].numel()
    return float(
        penalties[
            (
                (unexplained + (energy * (1 - shrinkage) ** 2).sum((1, 2))) / residual_fraction**2
            ).argmin()
        ]
    )
