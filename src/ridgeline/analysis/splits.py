"""Which runs to hold out, and the result of testing on them."""

from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.base import clone

from ridgeline.analysis.grouping import group_repeated_rows
from ridgeline.core.errors import InputError
from ridgeline.core.protocol import Surrogate
from ridgeline.core.randomness import validate_seed

LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_DEFAULT_FOLD_COUNT, _HOLD_OUT_THRESHOLD, _DEFAULT_TEST_FRACTION = 5, 500, 0.2
MIN_RUNS = 5


@dataclass(frozen=True)
class Validation:
    """A model's error and coverage on held-out runs.

    Attributes:
        method: A description of the split.
        scores: A row for each output: `nrmse` (RMSE over the output's standard deviation),
            `linear_nrmse` (the same for Bayesian ridge regression), `coverage_95`, and the number
            of `runs` tested. Scalar outputs also have the mean `log_density` and `crps`, in units
            of their standard deviation.
        coverage: The fraction of runs inside the prediction interval of each level.
        runs: Each tested run's prediction.
    """

    method: str
    scores: pd.DataFrame
    coverage: pd.DataFrame = field(repr=False)
    runs: pd.DataFrame = field(repr=False)

    @property
    def nrmse(self) -> float:
        """The mean of `scores["nrmse"]` over the outputs."""
        return float(self.scores["nrmse"].mean())

    @property
    def linear_nrmse(self) -> float:
        """The mean of `scores["linear_nrmse"]` over the outputs."""
        return float(self.scores["linear_nrmse"].mean())

    @property
    def coverage_95(self) -> float:
        """The mean of `scores["coverage_95"]` over the outputs."""
        return float(self.scores["coverage_95"].mean())

    def __repr__(self) -> str:
        return (
            f"Validation by {self.method}:\n{self.scores.to_string(float_format='{:.3g}'.format)}"
        )


def clone_for_fold[S: Surrogate](model: S) -> S:
    """Copy `model` unfitted, without its check for invalid runs.

    That check is made once on all the runs. A fold may lack the runs that explain an extreme one.
    """
    copy = clone(model)
    if copy.get_params().get("keep_outliers", True) is None:
        copy.set_params(keep_outliers=True)
    return copy


def splits(
    x: np.ndarray, folds: int | None, test_fraction: float | None, seed: int
) -> tuple[str, list[np.ndarray]]:
    """Masks of the tested runs. Near repeats stay together, or they would test nothing."""
    group = group_repeated_rows(x)
    count = int(group.max(initial=-1)) + 1
    if count < MIN_RUNS:
        raise InputError(f"Validation needs {MIN_RUNS} distinct runs, and there are {count}.")
    rank = np.random.default_rng(validate_seed(seed)).permutation(count)[group]
    if folds is not None and test_fraction is not None:
        raise InputError("Give folds or test_fraction, and not both.")
    if folds is None and test_fraction is None and count > _HOLD_OUT_THRESHOLD:
        test_fraction = _DEFAULT_TEST_FRACTION
    if test_fraction is not None:
        if not (isinstance(test_fraction, float) and 0 < test_fraction < 1):
            raise InputError(f"test_fraction is {test_fraction!r}; it must lie between 0 and 1.")
        is_test = rank < max(1, round(test_fraction * count))
        return f"holding out {is_test.sum()} of {len(x)} runs", [is_test]
    folds = _DEFAULT_FOLD_COUNT if folds is None else folds
    if not (isinstance(folds, Integral) and 2 <= folds <= count):
        raise InputError(f"folds is {folds!r}; it must be a whole number from 2 to {count}.")
    return f"{folds}-fold cross-validation", [rank % folds == fold for fold in range(folds)]
