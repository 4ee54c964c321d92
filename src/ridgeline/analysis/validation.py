"""Error and coverage on runs that the fit did not see."""

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ridgeline.analysis.curve_validation import validate_curves
from ridgeline.analysis.splits import LEVELS, Validation, clone_for_fold, splits
from ridgeline.core.arrays import Columns, Data, Grid, as_gradients, as_tensor, paired, take_rows
from ridgeline.core.errors import InputError
from ridgeline.core.outliers import reject_invalid_runs
from ridgeline.core.prediction import Prediction
from ridgeline.core.progress import Callback, part_of
from ridgeline.core.protocol import Surrogate
from ridgeline.estimators.functional.base import FunctionalSurrogate


def _convert_to_array(grid: Grid, what: str) -> np.ndarray:
    return as_tensor(grid, what, torch.device("cpu"), gaps=True).detach().numpy()


def _predict_linear_baseline(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    std = y.std() or 1.0
    model = make_pipeline(StandardScaler(), BayesianRidge()).fit(x, (y - y.mean()) / std)
    return y.mean() + std * model.predict(x_test)


def _compute_scoring_rules(
    observed: np.ndarray, quantiles: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The log density and CRPS of each value, given its quantiles at these even normal scores."""
    rows, step = np.arange(len(observed)), scores[1] - scores[0]
    left = ((quantiles < observed[:, None]).sum(1) - 1).clip(0, len(scores) - 2)
    slope = (np.diff(quantiles)[rows, left] / step).clip(1e-100)
    observed_scores = scores[left] + (observed - quantiles[rows, left]) / slope
    residuals = observed[:, None] - quantiles
    pinball = residuals * (norm.cdf(scores) - (residuals < 0))
    return norm.logpdf(observed_scores) - np.log(slope), 2 * step * pinball @ norm.pdf(scores)


def _predict_gaussian(model: BaseEstimator, x: Grid) -> Prediction:
    """Predict with a scikit-learn regressor. Without `return_std`, its intervals are NaN."""
    if isinstance(mean := model.predict(x), Prediction):  # a pipeline that ends in a surrogate
        return mean
    try:
        std = np.reshape(model.predict(x, return_std=True)[1], np.shape(mean))
    except TypeError:
        std = np.full(np.shape(mean), np.nan)
    return Prediction(mean, std, lambda score: mean + score * std)


def _evaluate_fold(
    model: BaseEstimator, train: tuple[Grid, Grid], test: tuple[Grid, Grid], rows: np.ndarray
) -> pd.DataFrame:
    """One line for each tested run and output, with whether each level's interval held it."""
    x, y = _convert_to_array(train[0], "x"), _convert_to_array(train[1], "y")
    inputs = model.inputs_ if isinstance(model, Surrogate) else Columns.of(train[0], "x")
    outputs = model.outputs_ if isinstance(model, Surrogate) else Columns.of(train[1], "y")
    (x_test,) = inputs.chunks(test[0], len(rows), torch.device("cpu"))
    observed = _convert_to_array(test[1], "y")
    if isinstance(model, Surrogate):
        prediction = model.without_ties().predict(x_test.detach().numpy())
    else:
        prediction = _predict_gaussian(model, test[0])

    def flatten(values: np.ndarray) -> np.ndarray:
        return values.reshape(observed.shape).ravel("F")

    linear = np.stack(
        [_predict_linear_baseline(x, column, x_test.detach().numpy()) for column in y.T], 1
    )
    results = pd.DataFrame(
        {
            "row": np.tile(rows, observed.shape[1]),
            "output": np.repeat(list(outputs.names), len(rows)),
            "observed": flatten(observed),
            "mean": flatten(prediction.mean),
            "std": flatten(prediction.std),
            "linear": flatten(linear),
        }
    )
    results["low"], results["high"] = map(flatten, prediction.interval(0.95))
    scores = np.linspace(-3.5, 3.5, 57)
    quantiles = np.stack([flatten(prediction.compute_at_score(score)) for score in scores], 1)
    results["log_density"], results["crps"] = _compute_scoring_rules(
        flatten(observed), quantiles, scores
    )
    for level in LEVELS:
        is_inside = results["observed"].between(*map(flatten, prediction.interval(level)))
        results[level] = is_inside.astype(float).where(results["std"].notna())
    return results[np.isfinite(results["observed"])]


def _build_validation(
    method: str, results: pd.DataFrame, names: list[str], y: np.ndarray
) -> Validation:
    stds = pd.DataFrame(np.where(np.isfinite(y), y, np.nan), columns=names).std(ddof=0)
    by_output = results.groupby("output")

    def compute_nrmse(column: str) -> pd.Series:
        squares = ((results[column] - results["observed"]) ** 2).groupby(results["output"]).mean()
        return squares**0.5 / stds.where(stds > 0, np.inf)

    coverage = by_output[list(LEVELS)].mean().reindex(names)
    scores = {
        "nrmse": compute_nrmse("mean"),
        "linear_nrmse": compute_nrmse("linear"),
        "coverage_95": coverage[0.95],
        "log_density": by_output["log_density"].mean() + np.log(stds.where(stds > 0)),
        "crps": by_output["crps"].mean() / stds.where(stds > 0),
        "runs": by_output.size(),
    }
    runs = results.drop(columns=[*LEVELS, "log_density", "crps"]).sort_values(
        "row", kind="stable", ignore_index=True
    )
    return Validation(method, pd.DataFrame(scores).reindex(names), coverage, runs)


def _get_row_labels(y: Grid) -> np.ndarray:
    return y.index.to_numpy() if isinstance(y, pd.DataFrame) else np.arange(len(y))


def _select_finished_runs(x: Data, y: Data) -> tuple[Grid, Grid, np.ndarray]:
    """The runs that have an output, with their labels in the whole table."""
    x, y = paired(x, y)
    finished = np.isfinite(_convert_to_array(y, "y")).any(1)
    as_tensor(x, "x", torch.device("cpu"), gaps=torch.from_numpy(~finished[:, None]))
    return take_rows(x, finished), take_rows(y, finished), _get_row_labels(y)[finished]


def validate(
    model: BaseEstimator,
    x: Data,
    y: Data,
    *,
    index: Data = None,
    gradients: Data = None,
    folds: int | None = None,
    test_fraction: float | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Validation:
    """Refit copies of `model` without the tested runs, and compare them with a linear model.

    Everything is refitted, the projection, dimension and transform included; `model` itself is not
    modified. The default is five folds, or one held-out fifth above 500 runs.

    Args:
        model: A surrogate, or any scikit-learn regressor. A regressor's intervals are those of
            `predict(x, return_std=True)`, and without that its coverage and scores are NaN.
        x: Inputs of shape `(n, D)`.
        y: Outputs of shape `(n,)` or `(n, P)`, or curves or spectra as the model's `fit` takes
            them.
        index: The index `(F,)` of curves or spectra.
        gradients: Gradients `(n, D)` or `(n, P, D)`, for a model that uses them.
        folds: The number of cross-validation folds.
        test_fraction: The fraction of runs to hold out once, instead of `folds`.
        seed: The seed of the split.
        callback: Called with a `Progress` as the work advances.

    Returns:
        Each output's scores and coverage, and each tested run's prediction.

    Raises:
        InputError: If there are fewer than five distinct runs, the split is invalid, or the model
            takes no `index` or `gradients`.
    """
    if index is not None and not isinstance(model, FunctionalSurrogate):
        raise InputError("index is for models of curves or spectra.")
    if gradients is not None and getattr(model, "uses_gradients", False) is False:
        raise InputError(f"{type(model).__name__} takes no gradients.")
    if isinstance(model, FunctionalSurrogate):
        return validate_curves(model, x, y, index, (folds, test_fraction, seed), callback)
    if gradients is not None:
        x, y = paired(x, y)
        gradients = as_gradients(
            gradients, Columns.of(x, "x"), Columns.of(y, "y"), len(y), torch.device("cpu")
        )
        gradients = gradients.numpy()[np.isfinite(_convert_to_array(y, "y")).any(1)]
    x, y, labels = _select_finished_runs(x, y)
    if getattr(model, "keep_outliers", True) is None:
        inputs, outputs = (
            torch.from_numpy(_convert_to_array(*each)) for each in ((x, "x"), (y, "y"))
        )
        for name, column in zip(Columns.of(y, "y").names, outputs.mT, strict=True):
            reject_invalid_runs(inputs, column, labels.tolist(), f"Output {name!r}")
    method, masks = splits(_convert_to_array(x, "x"), folds, test_fraction, seed)
    fold_results = []
    for index, is_test in enumerate(masks):
        train, test = ((take_rows(x, rows), take_rows(y, rows)) for rows in (~is_test, is_test))
        train_gradients = None if gradients is None else gradients[~is_test]
        progress = part_of(callback, index, len(masks))
        if isinstance(model, Surrogate):
            refitted = clone_for_fold(model).fit(
                *train, gradients=train_gradients, callback=progress
            )
        else:
            targets = _convert_to_array(train[1], "y")
            refitted = clone(model).fit(
                train[0], targets[:, 0] if targets.shape[1] == 1 else targets
            )
        fold_results.append(_evaluate_fold(refitted, train, test, labels[is_test]))
    return _build_validation(
        method,
        pd.concat(fold_results, ignore_index=True),
        list(Columns.of(y, "y").names),
        _convert_to_array(y, "y"),
    )


def evaluate(model: Surrogate, train: tuple[Data, Data], test: tuple[Data, Data]) -> Validation:
    """Score a model that was fitted on the `train` runs (x, y) against separate `test` runs."""
    x, y, _ = _select_finished_runs(*train)
    x_test, y_test, labels = _select_finished_runs(*test)
    results = _evaluate_fold(model, (x, y), (x_test, y_test), labels)
    method = f"{len(labels):,} separate test runs"
    return _build_validation(
        method, results, list(model.outputs_.names), _convert_to_array(y_test, "y")
    )
