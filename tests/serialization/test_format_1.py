"""Every format 1 file against what release 0.1.0 computed from it."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ridgeline as rl

DATA = Path(__file__).parents[1] / "data"
SUFFIX = "_format_1.safetensors"
NAMES = sorted(path.name.removesuffix(SUFFIX) for path in DATA.glob(f"*{SUFFIX}"))


def load_expected(name):
    with np.load(DATA / "format_1_predictions.npz") as arrays:
        return {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{name}/")}


def test_every_file_has_recorded_values():
    assert len(NAMES) == 17 and all("estimate" in load_expected(name) for name in NAMES)


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "rational_fit"])
def test_predictions_equal_recorded_values(name, is_resaved, device, tmp_path):
    model, expected = rl.load(DATA / f"{name}{SUFFIX}", device=device), load_expected(name)
    if is_resaved:
        model = rl.load(model.save(tmp_path), device=device)
    inputs, scale = expected["inputs"], np.abs(expected["estimate"]).max()
    assert_allclose(model.estimate(inputs), expected["estimate"], rtol=0, atol=1e-8 * scale)
    prediction = model.predict(inputs)
    actual = prediction.mean, prediction.std, *prediction.interval(0.95)
    # A variance is a difference of nearly equal terms, so it depends on the BLAS's rounding.
    tolerance = 1e-8 * scale + 1e-3 * expected["std"]
    for key, values in zip(("mean", "std", "low", "high"), actual, strict=True):
        assert (np.abs(values - expected[key]) <= tolerance).all(), key


def test_calibration_draws_equal_recorded_values(device):
    posterior = rl.load(DATA / f"calibration{SUFFIX}", device=device)
    expected = load_expected("calibration")
    assert_allclose(posterior.theta, expected["theta"], rtol=1e-10)
    assert_allclose(posterior.draws, expected["draws"], rtol=1e-10)


def test_rational_fit_equals_recorded_values(device):
    fit = rl.load(DATA / f"rational_fit{SUFFIX}", device=device)
    expected = load_expected("rational_fit")
    assert_allclose(fit.evaluate(expected["hz"]), expected["estimate"], rtol=1e-10)
    assert_allclose(fit.poles, expected["poles"], rtol=1e-12)
    assert_allclose(fit.residues, expected["residues"], rtol=1e-12)
    assert_allclose(fit.covariance(noise=0.01), expected["covariance"], rtol=1e-6)
