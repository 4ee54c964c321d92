"""Model-based outlier removal for scalar outputs, which `keep_outliers=False` asks for.

A long tail or a sharp peak is not an outlier. So a run must lie far from the others, be missed by
the fits with and without it, lie where they show no peak, and degrade the others' predictions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ridgeline.inference.model_selection import Output

LEAST_RUNS, UNEXPLAINED, GAIN = 15, 0.7, 0.7
_OUTLIER_THRESHOLD, _EXTREME_OUTLIER_THRESHOLD, _INTERVAL_SCORE = (
    1.5,
    100,
    8,
)  # in widths of the central 80%, and in standard deviations


def _compute_excess(y: Tensor) -> Tensor:
    """How far each value lies beyond the central 80%, in its widths."""
    low, high = y.nanquantile(y.new_tensor([0.1, 0.9]))
    return ((y - y.clamp(low, high)) / (high - low)).abs().nan_to_num(0, 0)


def _compute_loo_errors(output: Output) -> Tensor:
    """Leave-one-out, in the output's own units."""
    warp = output.blend.warp
    assert output.misses is not None
    return (output.blend.y - warp.decode(warp.targets - output.misses)).abs().nan_to_num(torch.inf)


def _exceeds_prediction_interval(
    output: Output, x: Tensor, y: Tensor, is_extreme: Tensor
) -> Tensor:
    ensemble = output.blend
    evaluation = ensemble.at(output.scaling(x))
    half_width = _INTERVAL_SCORE * (ensemble.variance(evaluation) + ensemble.noise_variance).sqrt()
    below, centre, above = (
        ensemble.warp.decode(evaluation.mean + k * half_width) for k in (-1, 0, 1)
    )
    low, high = ensemble.y.quantile(y.new_tensor([0.05, 0.95]))
    return ((y > above) & ((centre < high) | is_extreme)) | (
        (y < below) & ((centre > low) | is_extreme)
    )


def remove_outliers_and_refit(
    output: Output, x: Tensor, y: Tensor, refit: Callable[[Tensor], Output]
) -> Output:
    """The fit itself, or else `refit` of `y` with NaN at the runs in its selection "outliers"."""
    y, rows = y.where(y.isfinite(), torch.nan), output.rows
    if (
        len(rows) < LEAST_RUNS
        or not (suspect := (excess := _compute_excess(y)) > _OUTLIER_THRESHOLD).any()
    ):
        return output
    loo_errors = _compute_loo_errors(output)
    if not (suspect[rows] & (loo_errors > UNEXPLAINED * (y[rows] - y.nanmedian()).abs())).any():
        return output
    trial, is_outlier = refit(y.masked_fill(suspect, torch.nan)), suspect.clone()
    is_outlier[suspect] = _exceeds_prediction_interval(
        trial, x[suspect], y[suspect], excess[suspect] > _EXTREME_OUTLIER_THRESHOLD
    )
    if not is_outlier.any():
        return output
    if not is_outlier.equal(suspect):
        trial = refit(y.masked_fill(is_outlier, torch.nan))
    if _compute_loo_errors(trial).mean() > GAIN * loo_errors[~is_outlier[rows]].mean():
        return output
    return trial._replace(selection=trial.selection | {"outliers": is_outlier.nonzero()[:, 0]})
