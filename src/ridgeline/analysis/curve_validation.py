"""`validate` for curves and spectra."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from ridgeline.analysis.splits import LEVELS, Validation, clone_for_fold, splits
from ridgeline.core.arrays import Data
from ridgeline.core.outliers import reject_invalid_runs
from ridgeline.core.prediction import Prediction
from ridgeline.core.progress import Callback, part_of
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.estimators.functional.classical import FunctionalLinearModel
from ridgeline.rational.networks import common_reference
from ridgeline.representations.curves import read_curves


@dataclass(frozen=True, repr=False)
class CurveValidation(Validation):
    """`scores` has a row for each entry, pooled over the index, and its RMS `error` too.

    Coverage is pointwise, of the real and imaginary parts for spectra. `runs` has each tested run's
    error. `curves` (4, n, F, E) has their values, means, and 95% bands, in magnitude for spectra.
    """

    curves: np.ndarray = field(repr=False)

    def _pool_scores(self, column: str) -> float:
        squares = self.scores["spread"] ** 2
        return float(
            ((self.scores[column] ** 2 * squares).sum() / max(squares.sum(), 1e-300)) ** 0.5
        )

    @property
    def nrmse(self) -> float:
        return self._pool_scores("nrmse")

    @property
    def linear_nrmse(self) -> float:
        return self._pool_scores("linear_nrmse")

    @property
    def error(self) -> float:
        return float((self.scores["error"] ** 2).mean() ** 0.5)


def _compute_coverage(prediction: Prediction, y: np.ndarray, level: float) -> np.ndarray:
    low, high = prediction.interval(level)
    parts = (np.real, np.imag) if np.iscomplexobj(y) else (np.real,)
    return np.mean([(part(low) <= part(y)) & (part(y) <= part(high)) for part in parts], 0).mean(1)


def _evaluate_fold(
    model: FunctionalSurrogate, train: tuple[Data, Data], x: Data, y: np.ndarray
) -> list[np.ndarray]:
    """For each run and entry: the squared error, a linear model's, the coverages and the curves."""
    prediction = model.without_ties().predict(x)
    baseline = FunctionalLinearModel(
        keep_outliers=model.keep_outliers is None or model.keep_outliers, device="cpu"
    )
    linear = baseline.fit(*train, index=model.index_).without_ties().estimate(x)
    real_prediction = getattr(prediction, "magnitude", prediction)
    curves = np.stack(
        [abs(y) if model.is_complex else y, real_prediction.mean, *real_prediction.interval(0.95)],
        1,
    )
    errors = [
        (abs(each - y) ** 2).mean(1).reshape(len(y), -1) for each in (prediction.mean, linear)
    ]
    coverages = np.stack(
        [_compute_coverage(prediction, y, level).reshape(len(y), -1) for level in LEVELS], -1
    )
    return [*errors, coverages, curves.reshape(*curves.shape[:3], -1)]


def _build_validation(
    method: str, names: list[str], labels: Data, y: np.ndarray, fold_results: list[list[np.ndarray]]
) -> CurveValidation:
    model_errors, linear_errors, coverages, curves = map(
        np.concatenate, zip(*fold_results, strict=True)
    )
    std = y.var(0).mean(0).reshape(-1) ** 0.5
    coverage, scale = (
        pd.DataFrame(coverages.mean(0), names, LEVELS),
        np.where(std > 0, std, np.inf),
    )
    scores = {
        "nrmse": model_errors.mean(0) ** 0.5 / scale,
        "linear_nrmse": linear_errors.mean(0) ** 0.5 / scale,
        "coverage_95": coverage[0.95],
        "runs": len(model_errors),
        "error": model_errors.mean(0) ** 0.5,
        "spread": std,
    }
    runs = pd.DataFrame(
        {
            "row": labels,
            "error": model_errors.mean(1) ** 0.5,
            "coverage_95": coverages[..., LEVELS.index(0.95)].mean(1),
        }
    )
    return CurveValidation(
        method, pd.DataFrame(scores, names), coverage, runs, curves.swapaxes(0, 1)
    )


def evaluate_curves(
    model: FunctionalSurrogate, train: tuple[Data, Data], x: Data, y: np.ndarray
) -> CurveValidation:
    """Score a model that was fitted on the `train` runs against separate ones."""
    return _build_validation(
        f"{len(y):,} separate test runs",
        model.entries,
        range(len(y)),
        y,
        [_evaluate_fold(model, train, x, y)],
    )


def validate_curves(
    model: FunctionalSurrogate,
    x: Data,
    y: Data,
    index: Data,
    split: tuple[int | None, float | None, int],
    callback: Callback | None,
) -> CurveValidation:
    if isinstance(y, list | tuple) and len(y) and hasattr(y[0], "nports"):
        y = common_reference(y)[0]
    runs, _, _ = read_curves(x, y, index, torch.device("cpu"))
    if model.keep_outliers is None:
        reject_invalid_runs(runs.x, runs.y, runs.labels, "The response")
    x, y = runs.x.numpy(), runs.y.reshape(*runs.y.shape[:2], *runs.shape).numpy()
    (method, masks), fold_results = splits(x, *split), []
    for k, is_test in enumerate(masks):
        train = x[~is_test], y[~is_test]
        refitted = clone_for_fold(model).fit(
            *train, index=runs.index, callback=part_of(callback, k, len(masks))
        )
        fold_results.append(_evaluate_fold(refitted, train, x[is_test], y[is_test]))
    labels = np.concatenate([np.array(runs.labels)[is_test] for is_test in masks])
    return _build_validation(method, refitted.entries, labels, y, fold_results)
