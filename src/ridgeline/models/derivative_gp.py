"""A Gaussian process on values and gradients, without the matrix of size N·D.

A radial kernel's matrix times a vector costs N²·D, so conjugate gradients solve it. They give no
determinant, so the few hyperparameters are chosen by cross-validation, and the variances are the
ensemble's, rescaled to the cross-validated errors.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.kernels.stationary import inverse_multiquadric
from ridgeline.models.ensemble import EnsembleEvaluation, StackedEnsemble
from ridgeline.models.refinement import Refinement, compute_rms_error, estimate_variance_scale
from ridgeline.transforms.output import Warp, bend_limits, to_unit

MIN_RUNS, MAX_RUNS, _SEARCH_RUNS, _FOLD_COUNT, _TOLERANCE = 5, 1_500, 80, 5, 1e-9
_INITIAL_SETTINGS = {"bend": 0.0, "length": 0.3, "power": 0.25, "slope_noise": 0.01, "noise": 1e-3}
_SEARCH_GRID = {
    "length": (0.05, 0.12, 0.3, 0.6, 1.2),
    "power": (0.0, 0.12, 0.25, 0.5),
    "slope_noise": (1e-4, 1e-3, 0.01, 0.1, 1.0),
    "noise": (1e-6, 1e-4, 1e-3, 0.01, 0.1),
}


class Fit(NamedTuple):
    """A batch of fits: a linear trend, and weights (F, n, 1 + D) on the values and gradients."""

    metric: Tensor
    trend: Tensor
    weights: Tensor

    def __call__(self, runs: Tensor, points: Tensor) -> Tensor:
        a, b = points @ self.metric, runs @ self.metric
        kernel, slopes = inverse_multiquadric(a, b, a.new_zeros(len(a))), self.weights[..., 1:]
        directional = a @ slopes.mT - (b * slopes).sum(2)[:, None]
        smooth = ((kernel + 1) @ self.weights[..., :1])[..., 0] + (kernel**3 * directional).sum(2)
        return smooth + self.trend @ points.mT


def _fit(
    x: Tensor, values: Tensor, slopes: Tensor, used: Tensor, settings: dict[str, float]
) -> Fit:
    """On the runs that are `used` (F, n). A gradient that is NaN is not."""
    has_gradient = (used & slopes.isfinite().all(1)).to(x)[..., None]
    slopes = slopes.nan_to_num(0, 0, 0) * has_gradient
    trend = slopes.sum(1) / has_gradient.sum(1).clamp_min(1)
    slopes = (slopes - trend[:, None]) * has_gradient
    energy, basis = torch.linalg.eigh(
        slopes.mT @ slopes / has_gradient.sum(1)[:, None].clamp_min(1)
    )
    energy = energy.clamp_min(0) + 0.02 * energy.mean(1, keepdim=True) + 1e-12
    scales = energy ** settings["power"]
    scales = scales / scales.norm(dim=1, keepdim=True) * settings["length"]
    metric = basis * scales[:, None]
    z = x @ metric
    kernel = inverse_multiquadric(z, z, z.new_zeros(len(z)))
    first, second = kernel**3, 3 * kernel**5
    # The noises are fractions of the trend's residual variance, about length⁴ of the total.
    size = min(1.0, settings["length"] ** 4)
    by_slope = settings["slope_noise"] * size * (energy / energy.sum(1, keepdim=True)) ** 0.5
    by_slope = by_slope / x.shape[1] ** 0.5 / scales**2
    noise = torch.cat([torch.full_like(scales[:, :1], settings["noise"] * size), by_slope], 1)[
        :, None
    ]
    mask = torch.cat([used.to(x)[..., None], has_gradient.expand_as(slopes)], 2)

    def product(weights: Tensor) -> Tensor:
        a, b = weights[..., :1], weights[..., 1:]
        directional = z @ b.mT - (z * b).sum(2)[:, None]
        coefficients = first * a.mT + second * directional
        value = (kernel + 1) @ a + (first * directional).sum(2, keepdim=True)
        gradient = first @ b + coefficients @ z - coefficients.sum(2, keepdim=True) * z
        return (torch.cat([value, gradient], 2) + noise * weights) * mask

    blocks = [
        torch.linalg.eigh(matrix * each * each.mT)
        for matrix, each in ((kernel + 1, mask[..., :1]), (first, has_gradient))
    ]

    def precondition(rows: Tensor) -> Tensor:
        parts = zip(blocks, rows.tensor_split([1], 2), noise.tensor_split([1], 2), strict=True)
        solved = [v @ (v.mT @ r / (w.abs()[..., None] + s)) for (w, v), r, s in parts]
        return torch.cat(solved, 2) * mask

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2), keepdim=True)

    residual = (
        torch.cat([(values - trend @ x.mT)[..., None], slopes @ basis / scales[:, None]], 2) * mask
    )
    weights, direction = torch.zeros_like(residual), precondition(residual)
    square = dot(residual, direction)
    threshold = _TOLERANCE * square
    for count in range(1, int(settings["steps"])):
        if count % 20 == 0 and (square <= threshold).all():
            break
        image = product(direction)
        step = (square / dot(direction, image)).nan_to_num(0, 0, 0)
        weights, residual = weights + step * direction, residual - step * image
        solved, previous_square = precondition(residual), square
        square = dot(residual, solved)
        direction = solved + (square / previous_square).nan_to_num(0, 0, 0) * direction
    return Fit(metric, trend, weights)


def _warp_gradients(y: Tensor, gradients: Tensor, bend: float) -> tuple[Warp, Tensor]:
    warp = Warp.of(y, y.new_tensor(bend))
    rate = (warp.decode(warp.targets + 1e-4) - warp.decode(warp.targets - 1e-4)) / 2e-4
    return warp, gradients / rate[:, None]


def _cross_validate(
    x: Tensor, y: Tensor, gradients: Tensor, settings: dict[str, float]
) -> tuple[Warp, Tensor]:
    warp, slopes = _warp_gradients(y, gradients, settings["bend"])
    is_held_out = (
        torch.arange(len(x), device=x.device) % _FOLD_COUNT
        == torch.arange(_FOLD_COUNT, device=x.device)[:, None]
    )
    predictions = _fit(x, warp.targets, slopes, ~is_held_out, settings)(x, x)
    return warp, warp.targets - (predictions * is_held_out).sum(0)


def consistency(x: Tensor, y: Tensor, gradients: Tensor) -> Tensor:
    """The factor by which the gradients explain the runs' differences, by the trapezoid rule."""
    rows = gradients.isfinite().all(1)
    directional = gradients[rows] @ x[rows].mT
    directional = directional.diagonal()[:, None] - directional
    expected, observed = (directional - directional.mT) / 2, y[rows, None] - y[rows]
    return ((expected * observed).sum() / expected.square().sum()).nan_to_num(1, 1, 1)


class DerivativeGPPosterior(Refinement[EnsembleEvaluation]):
    kind = "guided"

    def __init__(
        self, base: StackedEnsemble, state: Mapping[str, Tensor], own: torch.nn.Module | None = None
    ) -> None:
        super().__init__(base, state)
        self.warp, self._scale = Warp.of(base.y, state["bend"]), state["scale"]
        self._fit = Fit(*(state[name] for name in Fit._fields))
        self.noise_variance = self._scale * base.noise_variance

    def mean(self, points: Tensor) -> Tensor:
        return self._fit(self.x, points)[0]

    def at(self, points: Tensor) -> EnsembleEvaluation:
        return self.base.at(points)._replace(mean=self.mean(points))

    def variance(self, a: EnsembleEvaluation) -> Tensor:
        return self._scale * self.base.variance(a)

    def covariance(self, a: EnsembleEvaluation, b: EnsembleEvaluation) -> Tensor:
        return self._scale * self.base.covariance(a, b)


def guided(base: StackedEnsemble, gradients: Tensor, error: Tensor) -> DerivativeGPPosterior | None:
    """Fit to the runs' `gradients` (n, D); return None unless competitive with `error`."""
    x, y = base.x, base.y
    search_rows = torch.linspace(0, len(x) - 1, min(len(x), _SEARCH_RUNS), device=x.device).long()
    low, high = bend_limits(to_unit(y)).tolist()
    warp_parameters = {float(base.bend), *(b for b in (-1.5, 0.0, 1.5, 3.0) if -low <= b <= high)}
    options = {
        "bend": sorted(warp_parameters),
        "factor": (1.0, float(consistency(x, y, gradients))),
        **_SEARCH_GRID,
    }
    settings, error_cache = (
        _INITIAL_SETTINGS | {"factor": 1.0, "steps": 140},
        dict[tuple[float, ...], float](),
    )

    def compute_validation_error(trial: dict[str, float]) -> float:
        if (key := tuple(trial.values())) not in error_cache:
            error_cache[key] = float(
                compute_rms_error(
                    *_cross_validate(
                        x[search_rows],
                        y[search_rows],
                        trial["factor"] * gradients[search_rows],
                        trial,
                    )
                )
            )
        return error_cache[key]

    for name in [*options] * 2:
        best = min(
            (settings | {name: value} for value in options[name]), key=compute_validation_error
        )
        settings = (
            best
            if compute_validation_error(best) < 0.95 * compute_validation_error(settings)
            else settings
        )  # a smaller gain is sampling noise
    gradients, settings["steps"] = settings["factor"] * gradients, 1500 if len(x) < 300 else 300
    warp, residuals = _cross_validate(x, y, gradients, settings)
    if (
        not compute_rms_error(warp, residuals) < 1.2 * error
    ):  # the ensemble's error estimate is biased low
        return None
    all_rows = torch.ones_like(y, dtype=torch.bool)[None]
    fit = _fit(
        x, warp.targets, _warp_gradients(y, gradients, settings["bend"])[1], all_rows, settings
    )
    loo_residuals, variances = map(
        torch.stack, zip(*(p.leave_one_out(1.0) for p in base.posteriors), strict=True)
    )
    mean_variance = (
        base.variance_scale
        * (base.weights @ (variances + (loo_residuals - base.weights @ loo_residuals) ** 2)).mean()
    )
    return DerivativeGPPosterior(
        base,
        fit._asdict()
        | {
            "bend": warp.bend,
            "error": compute_rms_error(warp, residuals),
            "scale": estimate_variance_scale(residuals) / mean_variance,
        },
    )
