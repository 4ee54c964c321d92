import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import norm
from torch.distributions import Normal

import ridgeline as rl
from ridgeline.analysis import information
from ridgeline.analysis.quantity import build_quantity
from ridgeline.analysis.validation import _compute_scoring_rules

HZ = np.linspace(9e9, 11e9, 81)


def resonator(x):
    return 1 / (1 + 2j * x[:, 1:] * (HZ / x[:, :1] - 1))


@pytest.fixture(scope="module")
def spectra():
    x = rl.design([(9.7e9, 10.3e9), (20, 40)], 20)
    return rl.TwoStageSurrogate(order=1).fit(x, resonator(x), HZ)


@pytest.fixture(scope="module")
def wing():
    x = rl.design({"a": (-1, 1), "b": (-1, 1)}, 30)
    y = pd.DataFrame({"drag": x["a"] ** 2 + 2 * x["b"] ** 2, "lift": x["a"] + x["b"]})
    y[x["a"] + x["b"] < -1] = np.nan
    return rl.SubspaceGP().fit(x.assign(twin=1 - 2 * x["a"], held=7.0), y)


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("resonance", 10.01e9, 1e-5),
        ("S_bandwidth", 10.01e9 / 30, 0.01),
        ("group_delay@9.98e9:10.04e9", 30 / np.pi / 10.01e9, 0.02),
        ("db_min@9.5e9:10.2e9", -10 * np.log10(1 + (60 * 0.51 / 10.01) ** 2), 1e-4),
        ("peak", 1, 0.003),
        ("real@10.5e9", 1 / (1 + (60 * 0.49 / 10.01) ** 2), 1e-6),
    ],
)
def test_derived_outputs_match_a_resonators_formulae(spectra, name, expected, tolerance):
    response = torch.tensor(resonator(np.array([[10.01e9, 30]])), device=spectra.device_)
    assert float(build_quantity(spectra, name)(response)) == pytest.approx(expected, rel=tolerance)


def test_joint_yield_matches_closed_form(spectra):
    limits = [{"quantity": "resonance", "minimum": 9.95e9}]
    limits.append({"quantity": "magnitude", "minimum": 0.5**0.5, "start": 9.9e9, "stop": 10e9})
    found = rl.estimate_yield(spectra, [Normal(1e10, 5e7), 30], rl.Specification(limits), 20_000)
    high = norm.sf(9.9e9 / (1 - 1 / 60), 1e10, 5e7)
    assert_allclose(found.failures["rate"], [norm.cdf(-1), high], atol=0.01)
    assert found.low - 0.005 < norm.sf(-1) - high < found.high + 0.005 < found.low + 0.05


def test_optimize_finds_target_and_maximum_yield(spectra):
    best = rl.optimize(spectra, None, resonator(np.array([[10.1e9, 25]]))[0], count=1)
    assert_allclose(best.x, [[10.1e9, 25]], rtol=2e-3)
    window = rl.Specification([{"quantity": "resonance", "minimum": 9.9e9, "maximum": 10e9}])
    best = rl.optimize(spectra, {1: 30}, window, tolerances={0: Normal(0.0, 3e7)}, count=1)
    assert best.x[0, 0] == pytest.approx(9.95e9, abs=1e7)
    assert best.value[0] == pytest.approx(2 * norm.cdf(5 / 3) - 1, abs=0.025)


def test_optimize_minimises_drag_under_lift_constraint(wing):
    best = rl.optimize(
        wing, None, "drag", constraints=rl.Specification([{"quantity": "lift", "minimum": 0.9}])
    )
    assert_allclose(best.x.iloc[0], [0.6, 0.3, -0.2, 7], atol=0.03)
    assert best.status == "ok" and best.low[0] <= best.value[0] == pytest.approx(0.54, abs=0.02)
    never = rl.optimize(
        wing, None, "drag", constraints=rl.Specification([{"quantity": "lift", "minimum": 3}])
    )
    assert never.status == "infeasible" and "lift >= 3" in never.message


def test_optimize_avoids_high_uncertainty():
    x = np.linspace(0, 6, 15)
    best = rl.optimize(rl.SubspaceGP().fit(x, np.sin(2 * x) - 0.05 * x), [(0, 40)], "y")
    assert_allclose(best.x[0], 5.51, atol=0.05)


def test_suggestions_are_new_rounded_tied_and_clear_of_failures(wing):
    first = rl.suggest(
        wing, {"a": (-1, 1), "b": (-1, 1)}, 5, steps=0.05, allowed=lambda x: x[:, 0] < 0.8
    )
    assert_allclose(first[["a", "b"]] * 20, (first[["a", "b"]] * 20).round())
    assert_allclose(first["twin"], 1 - 2 * first["a"], atol=1e-12)
    assert (first["held"] == 7).all() and (first["a"] < 0.8).all()
    points = torch.tensor(first.to_numpy(), device=wing.device_)
    lost, done = (torch.cdist(points, each) for each in (wing.failed_inputs, wing.training_inputs))
    assert (lost.amin(1) > done.amin(1)).all()
    more = rl.suggest(wing, None, 5, pending=first)
    assert np.linalg.norm(more.to_numpy()[:, None] - first.to_numpy(), axis=2).min() > 0.1


def test_suggested_runs_depend_on_the_acquisition_goal():
    x = np.r_[np.linspace(0, 3, 9), 5.5, 6]
    model, box = rl.SubspaceGP().fit(x, np.sin(2 * x) + 0.1 * x), [(0, 6)]
    assert 3.5 < rl.suggest(model, box)[0, 0] < 5.2
    assert abs(rl.suggest(model, [(0, 3)], objective="y", maximize=True)[0, 0] - 0.81) < 0.1
    near = rl.suggest(
        model, [(0, 3)], 3, limit=rl.Specification([{"quantity": "y", "maximum": 0.0}])
    )
    assert abs(model.estimate(near)).max() < 0.6


def test_botorch_optimises_the_exported_model(wing):
    pytest.importorskip("botorch")
    from botorch.acquisition import qLogNoisyExpectedImprovement
    from botorch.optim import optimize_acqf

    x = rl.design([(-1, 1)] * 2, 14)
    model = rl.SubspaceGP(device="cpu").fit(x, -((x - 0.3) ** 2).sum(1)).to_botorch()
    assert_allclose(model.posterior(torch.tensor([[0.0, 0.0]])).mean, -0.18, atol=0.03)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        torch.manual_seed(0)
        acquisition = qLogNoisyExpectedImprovement(model, torch.tensor(x))
        box = torch.tensor([[-1.0, -1], [1, 1]], dtype=torch.float64)
        found, _ = optimize_acqf(acquisition, box, 1, 2, 32, {"maxiter": 20})
    assert_allclose(found, 0.3, atol=0.15)


def test_scoring_rules_match_normal_closed_forms():
    scores, seen = np.linspace(-3.5, 3.5, 57), np.array([-1.3, 0.2, 9.0])
    density, crps = _compute_scoring_rules(seen, np.tile(2 * scores, (3, 1)), scores)
    z = seen / 2
    assert_allclose(density, norm.logpdf(seen, 0, 2))
    assert_allclose(
        crps, 2 * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5), rtol=0.01
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: rl.optimize(m, {1: (40, 20)}, "peak"), "'x1' are missing, crossed"),
        (lambda m: rl.optimize(m, None, "db"), "one number"),
        (lambda m: rl.optimize(m, None, "loudness"), "no output 'loudness'"),
        (
            lambda m: rl.optimize(
                m, None, rl.Specification([{"quantity": "db", "minimum": 0, "start": 1, "stop": 2}])
            ),
            "same units",
        ),
        (
            lambda m: rl.Specification([{"quantity": "db", "minimum": 1, "maximum": 0}]),
            "above its max",
        ),
        (
            lambda m: rl.suggest(
                m, None, constraints=rl.Specification([{"quantity": "peak", "minimum": 2}])
            ),
            "peak >= 2",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(spectra, call, message):
    with pytest.raises(rl.InputError, match=message):
        call(spectra)


def test_optimize_and_suggest_accept_a_calibrated_model():
    runs, at = rl.design({"a": (-1, 1), "shift": (-1, 1)}, 16), np.linspace(-1, 1, 6)
    model = rl.SubspaceGP().fit(runs, (runs["a"] - runs["shift"]) ** 2)
    post = rl.calibrate(model, at, (at - 0.4) ** 2, {"shift": (-1, 1)}, noise=0.01, chains=16)
    assert rl.optimize(post, {}, count=1).x.at[0, "a"] == pytest.approx(0.4, abs=0.1)
    assert abs(rl.suggest(post, {}, 2, objective="y")["a"] - 0.4).min() < 0.15
    assert rl.suggest(post, {}, 3)["a"].nunique() == 3
    found = post.to_botorch().posterior(torch.tensor([[0.9]], device=post.device_).double())
    assert found.mean.item() == pytest.approx(0.25, abs=0.03)


def test_optimized_batch_reduces_variance_more_than_greedy_batch(monkeypatch):
    x, new = rl.design([(-1, 1)] * 12, 20), torch.tensor(rl.design([(-1, 1)] * 12, 200, seed=1))
    model = rl.ARDGP(device="cpu").fit(x, np.sin(x).sum(1))

    def left():
        batch = torch.tensor(rl.suggest(model, None, 4))
        joint = model.latent(torch.cat([batch, new])).covariance_matrix[0]
        return (joint[4:, 4:] - joint[4:, :4] @ joint[:4, :4].inverse() @ joint[:4, 4:]).trace()

    moved = left()
    monkeypatch.setattr(
        information, "_optimize_batch", lambda runs, batch, *_: runs.space.unit(batch)
    )
    assert moved < 0.97 * left()
