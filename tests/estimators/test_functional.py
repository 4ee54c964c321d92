from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline
from sklearn.model_selection import cross_val_score
from torch.distributions import Normal

import ridgeline as rl

HZ = np.linspace(9e9, 11e9, 61)
KINDS = [
    rl.ResonanceSurrogate,
    rl.TwoStageSurrogate,
    rl.QuasiPhysicalSurrogate,
    rl.SpatialTemporalGP,
    rl.FunctionalLinearModel,
    rl.CurveSurrogate,
]


def inputs(count, size=2, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, size))


def rms(values):
    return np.mean(abs(values) ** 2) ** 0.5


def drude(x, hz):
    """The chapter's E11, conjugated."""
    f, resonance = hz / 1e9, 10 + 0.3 * x[:, :1]
    return np.conj((3 + 0.2 * x[:, 1:2]) * (1 - 0.05 * f**2 / (f**2 - resonance**2 + 0.5j * f)))


def responses(kind, x, hz=HZ):
    return abs(drude(x, hz)) if kind is rl.CurveSurrogate else drude(x, hz)


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return request.param().fit(inputs(30), responses(request.param, inputs(30)), index=HZ)


def test_intervals_cover_held_out_runs_at_new_frequencies(model):
    x, hz = 0.9 * inputs(40, seed=1), np.linspace(9.01e9, 10.99e9, 44)
    truth, prediction = responses(type(model), x, hz), model.predict(x, index=hz)
    limit = {
        rl.FunctionalLinearModel: 0.7,
        rl.SpatialTemporalGP: 0.05,
        rl.CurveSurrogate: 0.03,
    }.get(type(model), 1e-3)
    assert rms(prediction.mean - truth) < limit * rms(truth - truth.mean(0))
    if type(model) is not rl.SpatialTemporalGP:  # whose straight lines cut the corners
        low, high = prediction.interval(0.95)
        assert np.mean((low.real <= truth.real) & (truth.real <= high.real)) > 0.85
    with pytest.raises(rl.InputError, match="cover only"):
        model.predict(x, index=hz / 1e9)


def test_functional_surrogate_implements_the_protocol(model, tmp_path):
    x = torch.tensor(1.2 * inputs(3, seed=2), requires_grad=True)
    assert_allclose(model.decode(model.latent(x).mean).detach().cpu(), model.estimate(x).detach())
    assert torch.autograd.gradcheck(
        lambda x: model.estimate(x)[:, ::30].abs(),
        x,
        eps=1e-3,
        atol=1e-3,
        rtol=1e-2,
        nondet_tol=1e-6,
    )
    x, functions = x.detach().numpy(), model.sample(5, seed=1)
    assert_allclose(functions(x[1:]), functions(x)[:, 1:], rtol=1e-4)
    loaded = rl.load(model.save(tmp_path))
    assert_allclose(loaded.predict(x).std, model.predict(x).std, rtol=1e-9)
    assert repr(loaded.summary) == repr(model.summary) and loaded.get_params() == model.get_params()


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_file_loads(kind):
    model, x = (
        rl.load(Path(__file__).parents[1] / "data" / f"{kind.kind}_format_1.safetensors"),
        inputs(3, seed=5) / 2,
    )
    truth = responses(kind, x, model.index_)
    assert rms(model.estimate(x) - truth) < (
        0.1 if kind is rl.FunctionalLinearModel else 0.01
    ) * rms(truth)


def test_propagation_and_sensitivity_match_the_formula():
    model = rl.ResonanceSurrogate().fit(inputs(25, 3), drude(inputs(25, 3), HZ), HZ)
    draws = 20 * np.log10(abs(drude(np.random.default_rng(0).normal(0, 0.25, (20_000, 3)), HZ)))
    result = rl.propagate(model, Normal(torch.zeros(3), 0.25), 10_000, output="db")
    assert_allclose(result.interval(0.95), np.quantile(draws, [0.025, 0.975], axis=0), atol=0.15)
    total = rl.sensitivity(model, samples=256).total
    assert total["x0"] > 5 * total["x1"] > 1000 * total["x2"]


@pytest.mark.parametrize("delay, conjugate", [(0, False), (0, True), (2e-9, False)])
def test_crossing_poles_delay_and_either_convention(two_resonators, delay, conjugate, device):
    def spectra(x):
        return (np.conj if conjugate else np.array)(two_resonators(x, HZ, delay))

    x, new = inputs(40), 0.9 * inputs(20, seed=1)
    model = rl.TwoStageSurrogate(device=device).fit(x, spectra(x), HZ)
    assert rms(model.estimate(new) - spectra(new)) < 0.005 and model.summary.conjugated == conjugate
    fit = model.to_rational(new[:1], 1e-4)
    assert (fit.poles.real < 0).all() and fit.error < 1e-3
    assert rms(fit.evaluate(HZ) - two_resonators(new[:1], HZ, delay)[0]) < 0.005


def test_many_inputs_use_the_learned_subspace(tmp_path):
    def spectra(x):
        return drude(np.c_[np.sin(x.sum(1) / 3), x[:, :15].sum(1) / 5], HZ)

    x, new = inputs(80, 30), inputs(30, 30, seed=1)
    model = rl.load(rl.ResonanceSurrogate().fit(x, spectra(x), HZ).save(tmp_path))
    assert "subspaces" in max(model.summary.weights, key=model.summary.weights.get)
    assert rms(model.estimate(new) - spectra(new)) < 0.1 * model.summary.spread
    assert model.sample(3)(new).shape == (3, 30, 61)


@pytest.mark.parametrize("kind", [rl.ResonanceSurrogate, rl.CurveSurrogate])
def test_eight_runs_of_one_input_match_interpolation_accuracy(kind):
    x, new = np.linspace(-1, 1, 8), np.linspace(-1, 1, 41)
    y, truth = (responses(kind, np.c_[each, each]) for each in (x, new))
    assert rms(kind().fit(x, y, HZ).estimate(new) - truth) < 1.1 * rms(
        CubicSpline(x, y)(new) - truth
    )


def test_discontinuity_is_detected():
    def curves(x):
        return np.sin(x[:, :1] + np.linspace(0, 3, 9)) * (1 + 0.3 * x[:, 1:]) + (x[:, 1:] > 0.4)

    ((name, low, high),) = rl.CurveSurrogate().fit(inputs(40), curves(inputs(40))).summary.jumps
    assert name == "x1" and low < 0.4 < high


def test_invalid_runs_are_reported_and_do_not_degrade_the_fit():
    x, new = (
        pd.DataFrame(inputs(30), [f"run{k}" for k in range(30)], ["a", "b"]),
        inputs(9, seed=1) * 0.8,
    )
    y = drude(x.to_numpy(), HZ)
    y[3], y[7] = np.nan, y[7] + np.random.default_rng(0).normal(size=61)
    with pytest.raises(rl.InputError, match=r"rows \['run7'\].*no rational function"):
        rl.ResonanceSurrogate().fit(x, y, HZ)
    with pytest.warns(rl.OutlierWarning, match="run7"):
        model = rl.ResonanceSurrogate(keep_outliers=False).fit(x, y, HZ)
    assert (model.summary.failed_runs, model.summary.unfit_runs) == (["run3"], ["run7"])
    assert rms(model.estimate(new) - drude(new, HZ)) < 1e-3
    y[7] = y[x["a"].argmax() if x["a"].iloc[7] < 0 else x["a"].argmin()]
    assert "run7" in rl.ResonanceSurrogate().fit(x, y, HZ).summary.suspect_runs
    y[9, 50:] = np.nan
    with pytest.raises(rl.InputError, match="'run9' are cut short"):
        rl.ResonanceSurrogate().fit(x, y, HZ)


def test_runs_on_different_grids():
    x, grids = inputs(20), [np.linspace(9e9, 11e9, 80 + k) for k in range(20)]
    runs = [drude(row[None], hz)[0] for row, hz in zip(x, grids, strict=True)]
    assert (
        rms(rl.ResonanceSurrogate().fit(x, runs, grids).estimate(x / 2, HZ) - drude(x / 2, HZ))
        < 1e-3
    )
    runs[4], grids[4] = runs[4][:50], grids[4][:50]
    with pytest.raises(rl.InputError, match="Run 4 is cut short"):
        rl.ResonanceSurrogate().fit(x, runs, grids)


def test_linear_model_matches_penalised_least_squares_at_minimum_gcv():
    random, t, x = np.random.default_rng(0), np.linspace(0, 1, 25), inputs(12)
    y = np.sin(5 * t) * x[:, :1] + t**2 + 0.3 * random.normal(size=(12, 25))
    powers = np.c_[np.vander(t, 4), np.maximum(t[:, None] - np.arange(1, 6) / 6, 0) ** 3]
    design = np.kron(np.c_[np.ones(12), (x - x.mean(0)) / x.std(0)], powers)

    def hat(penalty):
        ridge = np.diag(np.tile(np.arange(9) >= 4, 3) * penalty)
        return design @ np.linalg.solve(design.T @ design + ridge, design.T)

    def gcv(penalty):
        return (
            np.sum((y.ravel() - hat(penalty) @ y.ravel()) ** 2)
            / (y.size - hat(penalty).trace()) ** 2
        )

    model = rl.FunctionalLinearModel(knots=5).fit(x, y, t)
    assert_allclose(model.estimate(x).ravel(), hat(model.penalty_) @ y.ravel(), atol=1e-5)
    assert gcv(model.penalty_) < min(gcv(3 * model.penalty_), gcv(model.penalty_ / 3))


def test_oscillators_recover_their_parameters():
    x, f = inputs(20), HZ / 1e9
    resonances = 9.5 + 0.1 * x[:, :1], 10.5 + 0.2 * x[:, 1:]
    y = 2 * (1 + sum(0.02 * each**2 / (each**2 - f**2 + 0.2j * f) for each in resonances))
    found = (
        rl.QuasiPhysicalSurrogate(link="lorentz", oscillators=2)
        .fit(x, y, HZ)
        .parameters([[0.5, 0.5]])
    )
    assert_allclose(found.iloc[0], [2, 0.02, 0.02, 9.55e9, 10.6e9, 0.2e9, 0.2e9], rtol=1e-3)


def test_custom_link_is_fitted_and_required_on_load(tmp_path, device):
    def decay(t, p):
        return p[0] * torch.exp(-p[1] * t)

    x, t = inputs(20), np.linspace(0, 2, 15)
    model = rl.QuasiPhysicalSurrogate(link=decay, start={"height": 1, "rate": 1}, device=device)
    model.fit(x, (3 + x[:, :1]) * np.exp(-(2 + x[:, 1:]) * t), t).save(tmp_path)
    assert_allclose(
        rl.load(tmp_path, link=decay).parameters([[0.5, -0.5]]), [[3.5, 1.5]], rtol=1e-3
    )
    for wrong in (None, lambda t, p: p[0] + p[1] * t):
        with pytest.raises(rl.InputError, match="link"):
            rl.load(tmp_path, link=wrong)


def test_validation_and_scikit_learn_agree():
    x = inputs(20)
    y = np.sin(x[:, :1] + np.linspace(0, 3, 9)) * x[:, 1:]
    validation = rl.validate(rl.CurveSurrogate(), x, y, folds=4)
    assert validation.nrmse < 0.2 < validation.linear_nrmse and len(validation.runs) == 20
    assert cross_val_score(rl.CurveSurrogate(), x, y, cv=4).min() > 0.9


def test_accuracy_on_filter_and_antenna_data(real_data):
    sweep = rl.read_sweep(real_data / "filter")
    assert sweep.x.shape == (150, 17) and len(sweep.repeats) == 2
    model = rl.ResonanceSurrogate().fit(sweep.x[:120], sweep.s[:120], sweep.hz)
    assert rms((model.estimate(sweep.x[120:]) - sweep.s[120:])[..., 0]) < 0.0157
    train, test = (rl.read_sweep(real_data / "antenna" / part) for part in ("train", "test"))
    assert (
        rms(rl.ResonanceSurrogate().fit(train.x, train.s, train.hz).estimate(test.x) - test.s)
        < 0.023
    )
