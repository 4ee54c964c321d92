"""Limits and derived outputs against closed forms, on a grid too coarse for straight lines."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import norm
from torch.distributions import Normal

import ridgeline as rl

HZ, QUALITY = np.linspace(9.5e9, 10.5e9, 21), 120


def compute_peak(f0, hz):
    return 1 / (1 + 2j * QUALITY * (hz - np.reshape(f0, (-1, 1))) / 1e10)


@pytest.fixture(scope="module")
def peak():
    x = pd.DataFrame({"f0": np.linspace(9.3e9, 10.7e9, 20)})
    return rl.TwoStageSurrogate(order=1).fit(x, compute_peak(x.f0, HZ), HZ)


@pytest.fixture(scope="module")
def dip():
    x = pd.DataFrame({"f0": np.linspace(9.3e9, 10.7e9, 20)})
    return rl.TwoStageSurrogate(order=1).fit(x, 1 - 0.99 * compute_peak(x.f0, HZ), HZ)


def evaluate(model, output, f0):
    return rl.propagate(model, np.reshape(f0, (-1, 1)), output=output).samples


def test_limit_between_samples_gives_the_exact_yield(peak):
    start, stop, scatter = 10.02e9, 10.03e9, Normal(10.025e9, 1e7)
    detuning = np.sqrt(10**0.1 - 1) * 1e10 / (2 * QUALITY)
    expected = np.diff(norm(10.025e9, 1e7).cdf([stop - detuning, start + detuning]))[0]
    limits = [{"quantity": "db", "start": start, "stop": stop, "minimum": -1}]
    limits += [{"quantity": lambda s: s[:, 20].abs(), "maximum": 0.5}]  # sees the runs' index
    actual = rl.estimate_yield(peak, {"f0": scatter}, rl.Specification(limits), 20_000).value
    assert actual == pytest.approx(expected, abs=0.01)


def test_derived_outputs_between_samples(peak, dip):
    f0, band = np.array([9.913e9, 10.025e9, 10.171e9]), np.linspace(10.01e9, 10.04e9, 2001)
    assert_allclose(
        evaluate(peak, "magnitude@10.02GHz", f0), abs(compute_peak(f0, 10.02e9))[:, 0], 1e-3
    )
    assert_allclose(evaluate(peak, "db_max", f0), 0, atol=0.01)
    assert_allclose(evaluate(dip, "magnitude_min", f0), 0.01, atol=1e-3)
    for model in (peak, dip):
        assert_allclose(evaluate(model, "resonance", f0), f0, atol=2e5)
        assert_allclose(evaluate(model, "bandwidth@9.9e9:10.18e9", f0), 1e10 / QUALITY, 0.01)
    values = compute_peak(f0, band)
    assert_allclose(
        evaluate(peak, "db_mean@10.01e9:10.04e9", f0), 20 * np.log10(abs(values)).mean(1), atol=0.02
    )
    delay = -np.polyfit(band - 1e10, np.angle(values).T, 1)[0] / (2 * np.pi)
    assert_allclose(evaluate(peak, "group_delay@10.01e9:10.04e9", f0), delay, 0.02)


def test_resonance_outside_its_band_is_reported_where_it_is(peak, dip):
    f0 = np.array([9.4e9, 9.7e9, 9.895e9, 10e9, 10.3e9, 10.6e9])
    for model, statistic in (
        (peak, "resonance"),
        (peak, "peak_at"),
        (dip, "resonance"),
        (dip, "dip_at"),
    ):
        assert_allclose(evaluate(model, f"{statistic}@9.9e9:10.1e9", f0), f0, atol=2e6)


def test_optimum_between_samples(peak):
    best = rl.optimize(peak, None, "db@10.025e9", maximize=True, count=1)
    assert best.x.f0[0] == pytest.approx(10.025e9, abs=2e6) and abs(best.value[0]) < 0.02


def test_step_in_a_real_curve_does_not_overshoot_its_limit():
    x, time = rl.design({"height": (1, 2)}, 10), np.arange(20.0)
    model = rl.CurveSurrogate().fit(x, np.outer(x.height, time > 8), time)
    assert_allclose(evaluate(model, "max", [1.2, 1.7]), [1.2, 1.7], 1e-3)
    assert_allclose(evaluate(model, "mean", [1.2, 1.7]), np.array([1.2, 1.7]) * 11 / 20, 1e-3)


def test_margins_accept_responses_at_the_runs_index(peak):
    mask = rl.Specification([{"quantity": "db", "start": 10.01e9, "stop": 10.12e9, "maximum": -6}])
    margins = mask.margins(peak)(peak.estimate(torch.tensor([[10.05e9], [9.6e9]]).double()))
    assert margins[0] < 0 < margins[1]
