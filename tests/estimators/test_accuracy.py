"""The default fit on problems whose answers are known."""

import warnings

import numpy as np
import pytest
import scipy.linalg
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ridgeline as rl
from ridgeline.simulators.quadratic import Quadratic


def scores(model, x, y):
    prediction = model.predict(x)
    low, high = prediction.interval(0.95)
    return np.sqrt(np.mean((prediction.mean - y) ** 2)) / y.std(), np.mean((low <= y) & (y <= high))


def uniform(function, inputs, runs, noise=0.0):
    random = np.random.default_rng(0)
    x = random.random((runs + 500, inputs))
    y = function(x) + noise * random.normal(size=len(x))
    return (x[:runs], y[:runs]), (x[runs:], y[runs:])


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_subspace_of_a_quadratic_is_recovered(dim, device):
    simulator, random = Quadratic(10, dim, seed=1), np.random.default_rng(dim)
    x = random.normal(size=(1200, 10))
    y = simulator(x) + 0.1 * random.normal(size=len(x))
    model = rl.SubspaceGP(device=device).fit(x[:200], y[:200])
    assert model.active_dim == dim and model.summary["y"].low_dimensional
    np.testing.assert_allclose(model.projection.T @ model.projection, np.eye(dim), atol=1e-12)
    found = model.projection / x[:200].std(0)[:, None]
    assert (
        scipy.linalg.subspace_angles(found, simulator.coefficients.projection.numpy()).max() < 0.1
    )
    error, coverage = scores(model, x[200:], y[200:])
    assert error < 1.35 * 0.1 / y[200:].std() and 0.9 < coverage < 0.99


def test_full_rank_function_is_reported_and_matches_ard_accuracy():
    train, test = uniform(lambda x: np.sin(5 * x + np.arange(5)).sum(1), 5, 120, noise=0.02)
    model = rl.SubspaceGP().fit(*train)
    with warnings.catch_warnings(action="ignore"):
        kernel = 1.0 * kernels.RBF([0.5] * 5) + kernels.WhiteKernel(1e-3)
        peer = GaussianProcessRegressor(kernel, normalize_y=True).fit(*train)
    assert "No low-dimensional structure" in repr(model.summary["y"]) and model.active_dim == 5
    assert scores(model, *test)[0] < 1.05 * np.std(peer.predict(test[0]) - test[1]) / test[1].std()


def friedman(x):
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]


@pytest.mark.parametrize(
    ("function", "inputs", "runs", "limit"),
    [
        (lambda x: np.sin(40 * x[:, 0]) * x[:, 0], 1, 60, 0.05),
        (lambda x: np.sin(14 * x[:, 0]) * np.cos(11 * x[:, 1]), 2, 120, 0.1),
        (lambda x: np.sin(9 * x[:, 0]), 1, 500, 1e-4),
        (friedman, 50, 150, 0.05),
        (lambda x: np.exp(x @ np.linspace(0, 1, 30)), 30, 60, 0.02),
        (lambda x: -np.exp(x @ np.linspace(0, 1, 30)), 30, 60, 0.02),
        (lambda x: np.tanh(2 * (x[:, :3].sum(1) - 1.5)), 1000, 100, 0.1),
    ],
    ids=[
        "quick wave",
        "quick surface",
        "dense and exact",
        "few of many",
        "growth",
        "negative growth",
        "wide",
    ],
)
def test_accuracy_on_difficult_functions(function, inputs, runs, limit):
    train, test = uniform(function, inputs, runs)
    error, coverage = scores(rl.SubspaceGP().fit(*train), *test)
    assert error < limit and coverage > 0.88


@pytest.mark.parametrize(("floor", "limit"), [(1.5, 0.15), (2.4, 1.0)])  # half, and 97%, lie on it
@pytest.mark.parametrize("sign", [1, -1])
def test_output_transform_is_stable_for_a_clipped_output(floor, limit, sign):
    train, (x, y) = uniform(lambda x: sign * np.maximum(x[:, :3].sum(1), floor), 6, 120)
    model = rl.SubspaceGP().fit(*train)
    error, coverage = scores(model, x, y)
    assert error < limit and coverage > 0.88
    repeated = model.decode(model.latent(np.r_[train[0], train[0]]).sample()).cpu()
    np.testing.assert_allclose(repeated, np.r_[train[1], train[1]], atol=0.05)


def test_pure_noise_is_reported_as_a_poor_fit():
    train, test = uniform(lambda x: 0 * x[:, 0], 10, 100, noise=1.0)
    model = rl.SubspaceGP().fit(*train)
    error, coverage = scores(model, *test)
    assert model.summary["y"].status == "poor" and not model.summary["y"].low_dimensional
    assert error < 1.08 and coverage > 0.9


def test_a_large_design_is_searched_on_a_subset_and_fitted_on_all(ridge):
    model = rl.SubspaceGP().fit(*ridge(801))
    assert model.active_dim == 2 and len(model.modules[0].train_targets) == 801
    x, y = ridge(500, seed=1)
    assert scores(model, x, y)[0] < 1.15 * 0.03 / y.std()


def test_accuracy_on_the_published_data(real_data):
    x, y = (np.load(real_data / "elliptic_long" / f"{name}.npy") for name in "XY")
    error, coverage = scores(rl.SubspaceGP().fit(x[:240], y[:240, 0]), x[240:], y[240:, 0])
    assert error < 0.04 and coverage > 0.88
