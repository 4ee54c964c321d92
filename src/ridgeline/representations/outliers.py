"""Model-based outlier removal for curves, by the tests that a scalar output gets."""

import torch
from torch import Tensor

from ridgeline.inference.outliers import GAIN, LEAST_RUNS, UNEXPLAINED
from ridgeline.representations.base import as_reals, squares
from ridgeline.representations.bases import component_parts
from ridgeline.representations.curves import Curves
from ridgeline.representations.features import find_features
from ridgeline.representations.mixture import held_out

# A single run may well be the only one with a resonance in the band, so these are high.
_OUTLIER_THRESHOLD, _MIN_ERROR_RATIO = (
    10,
    5,
)  # times the 90th percentile of the distances, and the others' largest error


def _compute_errors(training: Curves, held_out_runs: Curves) -> tuple[Tensor, Tensor]:
    """Compute each run's smallest principal-component error: leave-one-out, and held out."""
    features = find_features(training.x)
    parts, x = list(component_parts(training, features(training.x))), features(held_out_runs.x)
    loo_residuals = [held_out(part, training) for part in parts]
    test_residuals = [
        held_out_runs.y - part.decode(part.regression.mean(x).mT, training.index) for part in parts
    ]
    first, second = (
        torch.stack([*map(squares, each)]).nan_to_num(torch.inf).amin(0).sqrt()
        for each in (loo_residuals, test_residuals)
    )
    return first, second


def detect_outliers(curves: Curves) -> Tensor:
    values = as_reals(curves.y)
    distance = (values - values.median(0).values).norm(dim=1)
    reference_distance = distance.quantile(0.9)
    is_outlier = (
        (distance > _OUTLIER_THRESHOLD * reference_distance)
        & (reference_distance > 0)
        & (len(values) >= LEAST_RUNS)
    )
    if is_outlier.any():
        before, _ = _compute_errors(curves, curves.take(is_outlier))
        is_outlier &= before > UNEXPLAINED * distance
    if is_outlier.any():
        after, outlier_errors = _compute_errors(curves.take(~is_outlier), curves.take(is_outlier))
        is_improved = after.mean() < GAIN * before[~is_outlier].mean()
        is_outlier[is_outlier.clone()] = (
            outlier_errors > _MIN_ERROR_RATIO * after.max()
        ) & is_improved
    return is_outlier
