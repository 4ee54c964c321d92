from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skrf
import torch
from numpy.testing import assert_allclose
from torch.distributions import Normal, Poisson, Uniform

import ridgeline as rl

QUICK = {"chains": 16, "warmup": 30, "draws": 60}
HZ, X = np.linspace(9e9, 11e9, 41), np.linspace(0.05, 0.95, 12)


def simulator(x, k):
    return pd.DataFrame({"y": np.sin(3 * x * k) + k * x, "even": 1e-6 * ((k - 1) ** 2 + x)})


@pytest.fixture(scope="module")
def model():
    x = rl.design({"x": (0, 1), "k": (0.5, 1.5), "idle": (0, 1)}, 40)
    return rl.SubspaceGP().fit(x, simulator(x["x"], x["k"]))


@pytest.fixture(scope="module")
def post(model):
    y = simulator(X, 1.1) + np.random.default_rng(0).normal(size=(12, 2)) * [0.005, 5e-9]
    y["y"] += 0.15 * (X - 0.5) ** 2
    y.loc[3, "y"] = np.nan
    state = torch.random.get_rng_state()
    found = rl.calibrate(model, X, y[["even", "y"]], {"k": Normal(1.0, 0.25), "idle": (0, 1)})
    assert torch.equal(state, torch.random.get_rng_state())
    return found


def test_calibration_recovers_parameter_and_corrects_prediction(post):
    assert post.status == "ok" and post.theta.shape[1] == 2
    assert abs(post.theta[:, 0].mean() - 1.1) < 3 * post.theta[:, 0].std() < 0.06
    assert "did not inform 'idle'" in post.summary
    new = np.linspace(0.1, 0.9, 9)
    truth = simulator(new, 1.1)["y"] + 0.15 * (new - 0.5) ** 2
    real, *parts = (post.predict(new, part=each) for each in ("real", "simulator", "discrepancy"))
    assert (abs(real.mean[:, 0] - truth) < 4 * real.std[:, 0]).all() and real.std[:, 0].max() < 0.01
    assert_allclose(parts[0].mean + parts[1].mean, real.mean, rtol=1e-9)
    assert (abs(post.estimate(new) - real.mean) < 0.3 * real.std).all()
    assert_allclose(post.sample(400)(new).std(0), real.std, rtol=0.3)


def test_result_supports_save_arviz_and_propagation(post, tmp_path):
    again = rl.load(post.save(tmp_path / "post.safetensors"))
    assert_allclose(again.theta, post.theta)
    assert_allclose(again.predict(X).std, post.predict(X).std, rtol=1e-6)
    assert_allclose(post.to_arviz().posterior["k"].values.ravel(), post.theta[:, 0])
    low, high = rl.propagate(post, [Uniform(0.2, 0.8)], 2000, output="y").confidence("mean")
    grid = np.linspace(0.2, 0.8, 999)
    assert low < (simulator(grid, 1.1)["y"] + 0.15 * (grid - 0.5) ** 2).mean() < high < low + 0.05
    assert_allclose(rl.sensitivity(post, samples=256).total, 1, atol=0.1)


def test_format_1_file_loads():
    post = rl.load(Path(__file__).parents[1] / "data" / "calibration_format_1.safetensors")
    assert post.theta.mean() == pytest.approx(1.1, abs=0.03)
    assert_allclose(post.predict(X).mean, simulator(X, 1.1)["y"], atol=0.03)


def test_notes_report_multimodality_and_range_boundary(model):
    priors, options = {"k": (0.5, 1.5), "idle": 0.5}, {"discrepancy": False, "chains": 16}
    twice = rl.calibrate(model, X, simulator(X, 1.3)[["even"]], priors, noise=1e-8, **options)
    assert "'k' has several modes" in twice.summary and "idle" not in "".join(twice.notes)
    assert 0.3 < (twice.theta[:, 0] > 1).mean() < 0.7
    beyond = rl.calibrate(model, X, simulator(X, 1.55)[["y"]], priors, noise=0.02, **options)
    assert "edge of the simulated range" in beyond.summary


def test_unconverged_chains_warn_and_predict_raises_fit_error(model):
    with pytest.warns(RuntimeWarning, match="did not converge"):
        post = rl.calibrate(
            model, X, simulator(X, 1), {1: (0.5, 1.5), 2: 0.5}, chains=2, draws=5, warmup=4
        )
    assert post.status == "failed"
    with pytest.raises(rl.FitError, match="did not converge"):
        post.predict(X)


@pytest.mark.parametrize(
    "options", [{"method": "joint", "chains": 8}, {"discrepancy": "regression"}]
)
def test_joint_and_regression_variants_recover_parameter(options):
    x = rl.design([(0, 1), (0.5, 1.5)], 25)
    model, truth = rl.SubspaceGP().fit(x, simulator(*x.T)["y"]), simulator(X, 1.1)["y"] + 0.05 * X
    post = rl.calibrate(model, X, truth, {1: Normal(1.0, 0.25)}, noise=0.01, **QUICK | options)
    assert abs(post.theta.mean() - 1.1) < 3 * post.theta.std() < 0.1
    assert_allclose(post.predict(X).mean, truth, atol=0.02)


@pytest.fixture(scope="module")
def spectra(two_resonators):
    x = rl.design([(-1, 1), (-1, 1)], 25)
    return rl.TwoStageSurrogate(order=2).fit(x, two_resonators(x, HZ), HZ)


def shared_loss_model(problem):
    """Both ports have the same loss."""
    inputs = problem.sample_inputs(["x1", "port1_delay", "port2_delay", "port1_loss"])
    inputs["port2_loss"] = inputs["port1_loss"]
    problem.observe(inputs, noise=problem.sample_noise())


def test_custom_model_ties_port_parameters_of_spectra(spectra, two_resonators):
    y = two_resonators(np.array([[-0.5, 0.3], [0.6, 0.3]]), HZ) * 10 ** (-2 * 0.4 / 20)
    y += 0.01 * np.random.default_rng(0).normal(size=(*y.shape, 2)) @ [1, 1j]
    options = {"ports": True, "discrepancy": False, "pyro_model": shared_loss_model}
    post = rl.calibrate(spectra, [-0.5, 0.6], y, {1: (-1, 1)}, **QUICK | options)
    table = post.table().loc[["x1", "port1_delay", "port2_loss", "noise"]]
    assert (abs(table["mean"] - [0.3, 0, 0.4, 0.01]) < 4 * table["std"]).all()
    assert table.at["port2_loss", "std"] < 0.02
    assert post.draws["port1_loss"].equals(post.draws["port2_loss"])
    assert_allclose(post.predict([0.2]).mean, two_resonators(np.array([[0.2, 0.3]]), HZ), atol=0.03)


def test_networks_are_renormalised_and_port_parameters_recovered(spectra, two_resonators):
    networks, random = [], np.random.default_rng(0)
    for x, points in ((-0.5, 60), (0.0, 45), (0.6, 60), (0.6, 60)):
        hz = np.linspace(8.5e9, 11e9, points)
        through = np.exp(-2j * np.pi * hz[:, None] * [20e-12, -5e-12]) * [10 ** (-0.4 / 20), 1]
        s = two_resonators(np.array([[x, 0.3]]), hz)[0] * through[:, None] * through[..., None]
        s += 0.002 * random.normal(size=(*s.shape, 2)) @ [1, 1j]
        networks.append(skrf.Network(f=hz, f_unit="hz", s=s))
        networks[-1].renormalize(75)
    post = rl.calibrate(spectra, [-0.5, 0, 0.6, 0.6], networks, {1: (-1, 1)}, ports=True, **QUICK)
    table = post.table().loc[["x1", "port1_delay", "port2_delay", "port1_loss", "noise"]]
    assert (abs(table["mean"] - [0.3, 20e-12, -5e-12, 0.4, 0.002]) < 4 * table["std"]).all()
    assert post.route == "elements" and table.at["x1", "std"] < 0.02
    assert "renormalised" in post.summary and "left out" in post.summary
    assert_allclose(post.predict([0.2]).mean, two_resonators(np.array([[0.2, 0.3]]), HZ), atol=0.02)


def test_magnitude_view_without_design_inputs_recovers_parameters(spectra, two_resonators):
    y = 20 * np.log10(abs(two_resonators(np.array([[0.4, 0.3]]), HZ)[0, :, 1, 0]))
    y[5:9] = np.nan
    post = rl.calibrate(
        spectra,
        None,
        y,
        {0: (0.1, 1), 1: (-1, 1)},
        view="S21_db",
        noise=0.1,
        discrepancy=False,
        **QUICK,
    )
    assert post.route == "response" and post.predict().db.mean.shape == (1, 41, 2, 2)
    assert (abs(post.theta.mean(0) - [0.4, 0.3]) < 3 * post.theta.std(0)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"priors": {"kk": (0, 1)}}, "'kk', which is not among"),
        ({"priors": {"k": Normal(3.0, 1.0), "idle": 0.5}}, "6% of the prior of 'k'"),
        ({"priors": {"k": Poisson(1.0)}}, "discrete"),
        ({"priors": {"k": (0.5, 1.5)}}, "'x', 'idle'"),
        ({"y_obs": np.ones((12, 3))}, r"shape \(12, 3\)"),
        ({"y_obs": np.ones((11, 2))}, "12 rows, but y_obs has 11"),
        ({"y_obs": np.full((12, 2), np.nan)}, "no values"),
        ({"noise": [1, 2, 3]}, "noise has shape"),
        ({"noise": 0}, "above 0"),
        ({"ports": True}, "S-parameters"),
        ({"view": "db"}, "curves or spectra"),
    ],
)
def test_invalid_arguments_raise_input_error(model, changes, message):
    given = {"x_obs": X, "y_obs": np.ones((12, 2)), "priors": {"k": (0.5, 1.5), "idle": 0.5}}
    with pytest.raises(rl.InputError, match=message):
        rl.calibrate(model, **given | changes)


@pytest.mark.parametrize(
    ("y", "index", "message"),
    [
        (np.ones((1, 41, 2, 2)), None, "with a view"),
        (np.ones((1, 40, 2, 2), complex), None, "give index="),
        (np.ones((1, 41, 2, 2), complex), HZ / 1e9, "same units"),
    ],
)
def test_invalid_spectrum_raises_input_error(spectra, y, index, message):
    with pytest.raises(rl.InputError, match=message):
        rl.calibrate(spectra, [0.0], y, {1: (-1, 1)}, index=index)
