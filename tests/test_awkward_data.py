"""Properties that every estimator must have, whatever is odd about its runs."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ridgeline as rl

HZ = np.linspace(1, 2, 16)
SCALARS = {
    "subspace": rl.SubspaceGP,
    "deep": rl.DeepKernelGP,
    "ard": rl.ARDGP,
    "linear": rl.LinearModel,
    "classic": rl.ActiveSubspace,
    "likelihood": lambda: rl.MaximumLikelihoodGP(active_dim=1, rounds=30),
}
CURVES = {
    "curve": rl.CurveSurrogate,
    "functional_linear": rl.FunctionalLinearModel,
    "spatial_temporal": rl.SpatialTemporalGP,
}
SPECTRA = {
    "resonance": rl.ResonanceSurrogate,
    "two_stage": lambda: rl.TwoStageSurrogate(order=1),
    "quasi_physical": lambda: rl.QuasiPhysicalSurrogate(link="lorentz"),
}
KINDS = SCALARS | CURVES | SPECTRA
X, NEW = np.split(np.random.default_rng(0).uniform(-1, 1, (124, 3)), [24])
WEIGHTS = np.array([0.6, 0.3, 0.1])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def truth(kind, x):
    u = x[:, :3] @ WEIGHTS
    if kind in SPECTRA:
        return 2 + 0.3 / ((1.5 + 0.05 * u[:, None]) ** 2 - HZ**2 + 0.3j * HZ)
    return np.sin(u) if kind in SCALARS else np.sin(u)[:, None] * HZ + HZ**2


def noisy(kind, x):
    y = truth(kind, x)
    return y + 0.002 * np.random.default_rng(1).normal(size=y.shape)


def fit(kind, x, y, slopes=None, **settings):
    """`slopes` (n, D) are for the one estimator that needs them, and by default true."""
    if kind == "classic":
        if slopes is None:
            slopes = np.pad(gradients(np.asarray(x, float)), [(0, 0), (0, x.shape[1] - 3)])
        return KINDS[kind]().set_params(**settings).fit(x, y, gradients=slopes)
    return KINDS[kind]().set_params(**settings).fit(x, y, *([] if kind in SCALARS else [HZ]))


def gradients(x):
    return np.outer(np.cos(x[:, :3] @ WEIGHTS), WEIGHTS)


@cache
def plain(kind):
    return fit(kind, pd.DataFrame(X, columns=list("abc")), noisy(kind, X))


def error(kind, model, x=NEW, offset=0):
    y = truth(kind, NEW) + offset
    return np.sqrt(np.mean(abs(model.predict(x).mean - y) ** 2) / y.var(0).mean())


def test_units_and_order_change_nothing(kind):
    rows, columns = np.r_[np.random.default_rng(2).permutation(len(X)), :4], [2, 0, 1]
    units = np.array([1e-10, 1e10, 3])

    def disguised(x):
        return np.c_[(x[:, columns] + 50) * units, np.full(len(x), 7)]

    slopes = np.c_[1e-15 * gradients(X)[:, columns] / units, np.zeros(len(X))]
    model = fit(kind, disguised(X)[rows], 1e-15 * noisy(kind, X)[rows], slopes[rows])
    expected, found = plain(kind).predict(NEW), model.predict(disguised(NEW))
    assert (abs(1e15 * found.mean - expected.mean) / expected.std).max() < 0.1
    assert_allclose(1e15 * found.std, expected.std, rtol=0.15)


def test_a_seed_repeats_and_names_find_their_columns(kind):
    shuffled = pd.DataFrame(NEW, columns=list("abc"))[list("cab")]
    again = fit(kind, X, noisy(kind, X))
    assert_array_equal(plain(kind).predict(shuffled).mean, again.predict(NEW).mean)
    assert_array_equal(plain(kind).sample(2)(NEW[:2]), again.sample(2)(NEW[:2]))


def test_near_repeats_and_redundant_columns_in_noise_free_float32(kind):
    def wider(x):
        return np.c_[x, x[:, 0], x[:, 0] - 2 * x[:, 1]].astype(np.float32)

    x = np.r_[X, X[:6] + 1e-6]
    y = truth(kind, x)
    model = fit(kind, wider(x), y.astype(np.complex64 if kind in SPECTRA else np.float32))
    assert error(kind, model, wider(NEW)) < max(0.03, 1.5 * error(kind, plain(kind)))


def test_integer_inputs_and_an_output_on_a_large_offset(kind):
    x = np.round(10 * X).astype(int)
    model = fit(kind, x, noisy(kind, x / 10) + 1e6, gradients(x / 10) / 10)
    assert error(kind, model, 10 * NEW, 1e6) < max(0.03, 1.5 * error(kind, plain(kind)))


def test_error_code_is_refused_and_outliers_are_removed_on_request(kind):
    y = noisy(kind, X)
    y[5], y[17] = y[5] + 40, -9999
    with pytest.raises(rl.InputError, match=r"rows \['?17'?\].*-9999.*=False.*=True"):
        fit(kind, X, y)
    with pytest.warns(rl.OutlierWarning, match="without 2 .*(5.*17|17.*5)"):
        model = fit(kind, X, y, keep_outliers=False)
    assert error(kind, model) < max(0.03, 1.5 * error(kind, plain(kind)))


def test_a_constant_output(kind):
    y = truth(kind, 0 * X) + 1
    prediction = fit(kind, X, y).predict(NEW[: len(X)])
    assert_allclose(prediction.mean, y, atol=1e-3)
    assert prediction.std.max() < 1e-3


@pytest.mark.parametrize(("runs", "inputs"), [(5, 3), (10, 14)])
def test_too_few_runs_give_honest_intervals(kind, runs, inputs):
    x, new = np.split(np.random.default_rng(3).uniform(-1, 1, (100 + runs, inputs)), [runs])
    prediction = fit(kind, x, noisy(kind, x)).predict(new)
    inside = abs(prediction.mean - truth(kind, new)) <= 2 * prediction.std
    assert np.isfinite(prediction.std).all()
    assert inside.mean() > 0.7 or kind == "likelihood"  # which takes its projection as known


def test_intervals_widen_far_from_the_runs(kind):
    near, far = (np.median(plain(kind).predict(scale * NEW).std) for scale in (1, 30))
    assert 2 * near < far < np.inf


@pytest.mark.parametrize("width", [0.01, 0.03, 0.1])
def test_a_sharp_peak_or_a_long_tail_is_not_an_outlier(width):
    x = rl.design([(-1, 1)] * 2, 60)
    y = np.c_[1 / (1 + (x[:, 0] / width) ** 2), np.exp(x.sum(1) / width**0.5)]
    assert not any(
        each.outliers for each in rl.SubspaceGP(keep_outliers=False).fit(x, y).summary.values()
    )


def test_outliers_can_be_kept_and_are_remembered(tmp_path):
    y = np.where(np.arange(len(X)) == 3, 1e6, noisy("linear", X))
    assert rl.LinearModel(keep_outliers=True).fit(X, y).summary["y"].runs == len(X)
    with pytest.warns(rl.OutlierWarning):
        rl.LinearModel(keep_outliers=False).fit(X, y).save(tmp_path)
    assert rl.load(tmp_path).summary["y"].outliers == [3]


@pytest.mark.parametrize("kind", ["ard", "classic", "spatial_temporal"])
def test_801_runs_are_as_exact_as_fewer(kind):
    """GPyTorch's defaults turn to approximations above 800."""
    x = np.random.default_rng(4).uniform(-1, 1, (801, 3))
    y, at = noisy(kind, x), [HZ[:2]] * (kind in CURVES)
    model = KINDS[kind]().fit(x, y[:, :2], *at) if at else fit(kind, x, y)
    expected = truth(kind, NEW)[:, :2] if at else truth(kind, NEW)
    prediction = model.predict(NEW)
    assert_allclose(prediction.mean, expected, atol=0.003)
    assert np.median(prediction.std) == pytest.approx(0.002, rel=0.3)
