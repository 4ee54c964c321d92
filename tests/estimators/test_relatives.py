"""The talk's algorithm and the classic method."""

from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import torch

import ridgeline as rl

SIMULATOR = rl.Quadratic(5, 2, seed=1)
X = np.random.default_rng(0).normal(size=(300, 5))
Y, GRADIENTS = SIMULATOR.value_and_gradient(X)
NOISY = Y + 0.05 * np.random.default_rng(1).normal(size=300)


def angle(model, count):
    found = model.projection / X[:count].std(0)[:, None]
    return scipy.linalg.subspace_angles(found, SIMULATOR.coefficients.projection.numpy()).max()


@pytest.mark.parametrize("optimizer", ["cayley", "adam", "sgd"])
def test_maximum_likelihood_finds_the_subspace(optimizer, device):
    model = rl.MaximumLikelihoodGP(max_dim=3, optimizer=optimizer, device=device)
    model.fit(X[:80], NOISY[:80])
    assert model.active_dim == model.bic["bic"].idxmax() == 2 and angle(model, 80) < 0.05
    assert np.std(model.predict(X[80:]).mean - Y[80:]) < 0.1 * Y.std()
    penalty = 0.5 * (5 * 2 + 2 + 2) * np.log(80)
    assert model.bic.at[2, "log_likelihood"] - model.bic.at[2, "bic"] == pytest.approx(penalty)


def test_likelihood_matches_the_gpytorch_module():
    model = rl.MaximumLikelihoodGP(active_dim=1, rounds=10, device="cpu").fit(X[:40], NOISY[:40])
    (module,) = model.modules
    covariance = module.forward(*module.train_inputs).covariance_matrix
    covariance = covariance + module.likelihood.noise * torch.eye(40)
    dense = scipy.stats.multivariate_normal(cov=covariance).logpdf(module.train_targets)
    assert model.bic.at[1, "log_likelihood"] == pytest.approx(dense, abs=1e-4)


def test_active_subspace_matches_dense_eigenvalues(device):
    units = np.array([1, 1e6, 1e-6, 1, 1])
    x, slopes = pd.DataFrame(X[:100] * units), GRADIENTS[:100] / units
    slopes[3] = np.nan
    model = rl.ActiveSubspace(device=device).fit(x, Y[:100], gradients=slopes)
    scaled = np.delete(GRADIENTS[:100] * X[:100].std(0), 3, 0)
    expected = np.linalg.eigvalsh(scaled.T @ scaled / 99)[::-1]
    np.testing.assert_allclose(model.eigenvalues, expected, atol=1e-10)
    assert model.active_dim == 2 and angle(model, 100) < 1e-6
    spectrum = model.spectrum().head(2)
    assert spectrum["eigenvalue"].between(spectrum["low"], spectrum["high"]).all()
    chance = np.std((scaled @ model.projection[:, 0]) ** 2) / 99**0.5
    assert spectrum.at[1, "high"] - spectrum.at[1, "low"] == pytest.approx(3.92 * chance, rel=0.3)
    assert rl.validate(model, x, Y[:100], gradients=slopes, folds=2).nrmse < 0.02


@pytest.mark.parametrize(
    ("model", "gradients", "message"),
    [
        (rl.ActiveSubspace(), None, "needs the runs' gradients"),
        (rl.ActiveSubspace(), GRADIENTS[:30, :4], r"need \(30, 5\)"),
        (rl.ActiveSubspace(), 0 * GRADIENTS[:30], "non-zero gradient"),
        (rl.MaximumLikelihoodGP(), GRADIENTS[:30], "takes no gradients"),
        (rl.MaximumLikelihoodGP(optimizer="newton"), None, "'cayley'"),
    ],
)
def test_invalid_arguments_raise_input_error(model, gradients, message):
    with pytest.raises(rl.InputError, match=message):
        model.fit(X[:30], Y[:30], gradients=gradients)


@pytest.mark.parametrize("kernel", [None, gpytorch.kernels.MaternKernel()])
@pytest.mark.parametrize(
    "model", [rl.ActiveSubspace(max_dim=2), rl.MaximumLikelihoodGP(max_dim=2, rounds=5)]
)
def test_save_and_load_round_trip(model, kernel, tmp_path):
    gradients = np.stack([GRADIENTS[:30], 0 * X[:30]], 1) if model.uses_gradients else None
    model.set_params(kernel=kernel).fit(X[:30], np.c_[Y[:30], np.ones(30)], gradients=gradients)
    again = rl.load(model.save(tmp_path / "model"))
    assert type(again) is type(model) and again.max_dim == 2
    np.testing.assert_allclose(again.predict(X).std, model.predict(X).std, rtol=1e-6)
    np.testing.assert_allclose(again.estimate(X), model.predict(X).mean, atol=1e-5)
    tables = [each.spectrum() if each.uses_gradients else each.bic for each in (model, again)]
    pd.testing.assert_frame_equal(tables[0][0], tables[1][0])


@pytest.mark.parametrize("kind", ["active_subspace", "maximum_likelihood_gp"])
def test_format_1_files_load(kind):
    model = rl.load(Path(__file__).parents[1] / "data" / f"{kind}_format_1.safetensors")
    x = np.linspace(-0.5, 0.5, 12).reshape(4, 3)
    np.testing.assert_allclose(model.predict(x).mean, np.sin(x[:, 0] + x[:, 1]), atol=0.01)
