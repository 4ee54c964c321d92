import numpy as np
import pytest
import torch
from torch.distributions import Uniform

import ridgeline as rl
from ridgeline.core.outliers import detect_invalid_runs

X = np.random.default_rng(0).random((60, 3))
Y = np.sin(3 * X[:, 0]) + X[:, 1]


def find_rows(x, y):
    return detect_invalid_runs(torch.tensor(x), torch.tensor(y)).nonzero()[:, 0].tolist()


def compute_force(x, slope=300, threshold=1.75):
    return 1 + 0.3 * x[:, 0] + 0.2 * x[:, 2] + slope * np.maximum(x[:, 0] + x[:, 1] - threshold, 0)


@pytest.mark.parametrize("value", [-9999, -999, 99, 999.9, 9.99e37, 1e6, -3e12, 1e300])
@pytest.mark.parametrize("rows", [[7], [7, 30, 41]])
def test_error_codes_and_diverged_values_are_detected(value, rows):
    y = Y.copy()
    y[rows] = value
    assert find_rows(X, y) == find_rows(X, np.c_[Y, y] + 0j) == rows


def test_error_code_is_detected_in_a_region_among_large_values_and_few_runs():
    assert find_rows(X, np.where(X[:, 0] > 0.8, -9999, 500 * Y)) == [*np.flatnonzero(X[:, 0] > 0.8)]
    assert find_rows(X[:5], np.r_[Y[:4], -9999]) == [4]


def test_failure_regions_peaks_and_tails_are_valid():
    for seed in range(200):
        x = np.random.default_rng(seed).random((100, 4))
        outputs = [compute_force(x, threshold=threshold) for threshold in (1.6, 1.75, 1.9)]
        outputs += [np.exp(30 * x.sum(1)), 1 / (1 + (300 * (x[:, 0] - 0.5)) ** 2)]
        outputs += [np.where(x[:, 0] > 0.95, 100, x[:, 1]), np.maximum(x[:, 0] - 0.95, 0)]
        outputs += [
            np.where(x[:, 0] > 0.9, 0, 300 + 1e-3 * x[:, 1]),
            np.minimum(999, 2e3 * x[:, 0]),
        ]
        outputs += [
            np.where(x[:, 0] > cut, 300 + 100 * x[:, 1], 1e-9 * x[:, 2]) for cut in (0.5, 0.85)
        ]
        assert not any(find_rows(x, y) for y in outputs), seed


def test_failure_region_enters_the_yield():
    x = np.random.default_rng(6).random((100, 4))
    model = rl.SubspaceGP().fit(x, compute_force(x))
    limit = rl.Specification([{"quantity": "y", "maximum": 5}])
    expected = np.mean(compute_force(np.random.default_rng(1).random((10**5, 4))) <= 5)
    assert model.summary["y"].runs == 100
    actual = rl.estimate_yield(model, [Uniform(0.0, 1.0)] * 4, limit, 20_000).value
    assert actual == pytest.approx(expected, abs=0.012)
    curves = rl.CurveSurrogate().fit(x, np.outer(compute_force(x), np.linspace(1, 2, 6)))
    assert len(curves.training_inputs) == 100


def test_validation_names_the_rows_of_the_whole_table():
    with pytest.raises(rl.InputError, match=r"rows \[41\]"):
        rl.validate(rl.LinearModel(), X, np.where(np.arange(60) == 41, 1e9, Y))


def test_every_analysis_reports_removed_runs(tmp_path):
    with pytest.warns(rl.OutlierWarning):
        rl.ARDGP(keep_outliers=False).fit(X, np.where(np.arange(60) == 7, -9999, Y)).save(tmp_path)
    model, scatter = rl.load(tmp_path), [Uniform(0.1, 0.9)] * 3
    limit = rl.Specification([{"quantity": "y", "maximum": 1}])
    options = {"noise": 0.05, "discrepancy": False, "chains": 16, "warmup": 20}
    for analyse in (
        lambda: rl.propagate(model, scatter, 100),
        lambda: rl.estimate_yield(model, scatter, limit, 100),
        lambda: rl.sensitivity(model, scatter, 16),
        lambda: rl.optimize(model, None, count=1),
        lambda: rl.calibrate(model, X[:3, 1:], Y[:3], {0: (0.1, 0.5)}, **options),
    ):
        with pytest.warns(rl.OutlierWarning, match="without 1 outlier"):
            assert "without 1 outlier" in repr(analyse())
    with pytest.warns(rl.OutlierWarning, match="without 1 outlier"):
        rl.suggest(model, None)
