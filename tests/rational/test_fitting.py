from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import skrf
import torch
from numpy.testing import assert_allclose
from skrf.vectorFitting import VectorFitting

import ridgeline as rl

HZ = np.linspace(1e9, 10e9, 121)
BETWEEN = np.linspace(1.01e9, 9.99e9, 333)


def by_frequency(poles):
    return np.take_along_axis(poles, poles.imag.argsort(-1), -1)


@pytest.mark.parametrize("entries", [(), (1, 1), (3, 3)])
def test_known_poles_are_recovered_in_every_layout(resonant, entries, device):
    s, poles = resonant(HZ, 4, entries=entries)
    fit, one = rl.vector_fit(HZ, s, 6, device=device), rl.vector_fit(HZ, s[2], 6, device=device)
    assert_allclose(by_frequency(fit.poles), by_frequency(poles), rtol=1e-8)
    assert_allclose(fit.evaluate(BETWEEN), resonant(BETWEEN, 4, entries=entries)[0], atol=1e-7)
    assert fit.residues.shape == (4, 6, *entries) and not fit.delay.any()
    assert_allclose(one.residues, fit[2].residues, rtol=1e-6)
    assert_allclose(one.evaluate(-HZ), one.evaluate(HZ).conj(), atol=1e-12)


def test_refinement_reaches_the_least_squares_optimum(resonant):
    s = resonant(HZ, noise=0.03)[0][0]
    fit, axis = rl.vector_fit(HZ, s, 6), 1j * HZ[:, None] / 1e9

    def misfit(v):
        poles, residues = v[:3] + 1j * v[3:6], v[6:9] + 1j * v[9:12]
        terms = residues / (axis - poles) + residues.conj() / (axis - poles.conj())
        return (terms.sum(1) + v[12] - s).view(float)

    poles, residues = (part[::2] / (2e9 * np.pi) for part in (fit.poles, fit.residues))
    start = np.r_[poles.real, poles.imag, residues.real, residues.imag, fit.constant]
    assert fit.error == pytest.approx(np.linalg.norm(misfit(start)) / len(HZ) ** 0.5)
    least = scipy.optimize.least_squares(misfit, start)
    assert fit.error == pytest.approx((2 * least.cost / len(HZ)) ** 0.5, rel=3e-4)


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-2])
def test_each_members_order_is_found_without_fitting_the_noise(resonant, noise):
    s = np.concatenate([resonant(HZ, 3, pairs, noise=noise)[0] for pairs in (1, 4)])
    s[5] += 3e9 / (2j * np.pi * HZ + 1e10)
    fit = rl.vector_fit(HZ, s)
    assert list(fit.orders) == [2, 2, 2, 8, 8, 9] and fit.poles.shape == (6, 9)
    assert fit[0].order == 2 and (fit.poles.real < 0).all()
    assert np.abs(fit.evaluate(HZ) - s).std() <= 1.5 * noise + 1e-8


def test_status_reports_whether_tolerance_is_met(resonant):
    s = resonant(HZ, pairs=2, noise=1e-3)[0][0] + 0.02 * resonant(HZ, pairs=1, seed=1)[0][0]
    loose, tight = (rl.vector_fit(HZ, s, tolerance=limit) for limit in (1e-2, 1e-5))
    assert (loose.order, loose.status, tight.order, tight.status) == (4, "ok", 6, "poor")
    assert rl.vector_fit(HZ, resonant(HZ, pairs=5)[0][0], 2).status == "poor"


@pytest.mark.parametrize("order", [6, None])
@pytest.mark.parametrize("conjugated", [False, True])
def test_delays_and_the_sign_convention_are_found(resonant, order, conjugated, device):
    delays = np.array([0.9e-9, 0.35e-9])

    def spectrum(hz, noise=0):
        turn = np.exp(-2j * np.pi * hz[:, None, None] * (delays[:, None] + delays))
        s = resonant(hz, entries=(2, 2), noise=noise)[0][0] * turn
        return s.conj() if conjugated else s

    fit = rl.vector_fit(HZ, spectrum(HZ, 1e-4), order, device=device)
    assert (fit.order, fit.conjugated) == (6, conjugated)
    assert_allclose(fit.port_delay, delays, rtol=1e-4)
    assert_allclose(fit.evaluate(BETWEEN), spectrum(BETWEEN), atol=3e-4)
    known = rl.vector_fit(HZ, spectrum(HZ), 6, delay=delays, conjugate=conjugated)
    assert known.error < 1e-8


def line(hz, mismatch, delay):
    through = np.exp(-2j * np.pi * hz * delay - 0.2 * np.sqrt(hz / 1e10))
    s = np.array([[mismatch * (1 - through**2), (1 - mismatch**2) * through]])[0]
    return (
        np.array([s, s[::-1]]).transpose(2, 0, 1) / (1 - (mismatch * through) ** 2)[:, None, None]
    )


def narrow(hz):
    poles = 2j * np.pi * (3e11 + np.array([-3e6, 1e6, 4e6])) - 3e6
    return (1e6 / (2j * np.pi * hz[:, None] - poles)).sum(1) - 0.5j


SWEEPS = {
    "nine decades": (
        np.geomspace(1, 1e9, 150),
        lambda f: sum(1 / (1 + 1j * f / 30**k) for k in range(1, 6)),
    ),
    "from 0 Hz": (np.linspace(0, 1e6, 60), lambda f: 1 / (1 + 0.3j * f / 4e5 - (f / 4e5) ** 2)),
    "narrow and high": (3e11 + np.linspace(-1e7, 1e7, 101), narrow),
    "tiny values": (HZ, lambda f: 1e-180 / (1 + 1j * f / 3e9)),
    "a matched line": (np.linspace(1e8, 1e10, 400), lambda f: line(f, 0, 1e-8)),
    "a mismatched line": (np.linspace(1e8, 1e10, 400), lambda f: line(f, 0.05, 1e-9)),
    "nothing": (HZ, lambda f: 0 * f),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_irregular_sweeps_interpolate_accurately(name):
    hz, response = SWEEPS[name]
    fit, middles = (
        rl.vector_fit(hz, response(hz), tolerance=1e-3 * ("line" in name) or None),
        (hz[1:] + hz[:-1]) / 2,
    )
    limit = (1e-2 if "line" in name else 1e-5) * np.abs(response(hz)).max()
    assert fit.status == "ok" and np.abs(fit.evaluate(middles) - response(middles)).max() <= limit


def test_unpaired_poles_with_both_terms(draw):
    poles = 2e9 * np.pi * (1j * np.array([4.0, 5.5, 7]) - 0.2)
    s = 2j * np.pi * HZ
    values = (
        (np.array([1e9, 2e9j, -1e9]) / (s[:, None] - poles)).sum(1) + 0.2j + (1 + 1j) * 1e-12 * s
    )
    fit = rl.vector_fit(HZ, values * np.exp(-1e-9 * s), real=False, proportional=True)
    assert_allclose(fit.poles, poles, rtol=1e-6)
    assert_allclose(
        [fit.constant, 1e12 * fit.proportional, 1e9 * fit.delay], [0.2j, 1 + 1j, 1], atol=1e-5
    )


def test_weights_gaps_and_repeats(resonant):
    (s,), (poles,) = resonant(HZ, entries=(2, 2))
    rows = np.random.default_rng(0).integers(0, len(HZ), 300)
    spoiled, weights = s[rows], 1 / np.abs(s[rows])
    spoiled[5, 0, 1], spoiled[9], weights[9] = np.nan, 99, 0
    fit = rl.vector_fit(HZ[rows], spoiled, 6, weights=weights)
    assert_allclose(by_frequency(fit.poles), by_frequency(poles), rtol=1e-7)
    assert "1 samples not finite" in repr(fit) and fit.error < 1e-8


@pytest.mark.parametrize("order", [6, None])
def test_failed_member_does_not_affect_the_batch(resonant, order):
    s = resonant(HZ, 6, noise=1e-3)[0]
    clean = rl.vector_fit(HZ, s[4:], order)
    s[0], s[1], s[2, 3:], s[3] = np.nan, 0, np.inf, 1e200 * s[3]
    fit = rl.vector_fit(HZ, s, order)
    assert list(fit.status[[0, 1, 3, 4, 5]]) == ["failed", *["ok"] * 4]
    assert_allclose(fit[4:].poles, clean.poles, rtol=1e-6)


def test_redundant_pole_adds_no_spike_between_samples(resonant):
    fit = rl.vector_fit(HZ, resonant(HZ, 20, noise=0.01)[0], 14)
    dense = np.linspace(1e9, 10e9, 5000)
    assert np.abs(fit.evaluate(dense) - resonant(dense, 20)[0]).max() < 0.25


@pytest.mark.parametrize(
    ("hz", "s", "options", "message"),
    [
        (HZ[:5], np.ones(5), {"order": 8}, "determine 4 poles at most"),
        (HZ[[0, 0, 1]], np.ones(3), {}, "2 distinct frequencies"),
        (HZ, np.ones(7), {}, r"must be \(121,\)"),
        (HZ, np.full(121, np.nan), {}, "finite at 0 of 121"),
        (-HZ, np.ones(121), {}, "negative"),
        (HZ * np.inf, np.ones(121), {}, r"hz\[0\]"),
        (HZ, np.ones(121), {"weights": np.ones(3)}, "weights has shape"),
        (HZ, np.ones(121), {"order": 0}, "order is 0"),
        (HZ, np.ones(121), {"delay": -1}, "delay"),
        (HZ, ["a"] * 121, {}, "numbers"),
    ],
)
def test_invalid_arguments_raise_input_error(hz, s, options, message):
    with pytest.raises(rl.InputError, match=message):
        rl.vector_fit(hz, s, **options)


def test_network_round_trips_through_a_saved_fit(resonant, tmp_path):
    z0 = np.c_[np.linspace(40, 60, 121) + 2j, np.full(121, 75)]
    network = skrf.Network(f=HZ, f_unit="hz", s=resonant(HZ, entries=(2, 2))[0][0], z0=z0)
    fit = rl.load(rl.vector_fit([network] * 2, order=6).save(tmp_path / "fit"))[1]
    assert_allclose(fit.to_network().z, network.z, rtol=1e-6)
    assert_allclose(fit.to_network([5.5e9]).z0, [[50 + 2j, 75]])


def test_format_1_file_loads():
    fit = rl.load(Path(__file__).parents[1] / "data" / "rational_fit_format_1.safetensors")
    assert_allclose(fit.evaluate([2e3]), [1 / (1 + 2j)])


def test_no_tensor_is_made_on_the_default_device(resonant):
    s = resonant(HZ, entries=(2, 2))[0][0] * np.exp(-2e-9j * HZ)[:, None, None]
    with torch.device("meta"):
        fit = rl.vector_fit(HZ, 3 * s, device="cpu")
        assert fit.enforce_passivity(force=True).fit.passivity().passive
        assert np.isfinite(fit.covariance()).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ring slot measured.s1p", "190ghz_tx_measured.S2P"])
def test_measured_files_fit_better_than_with_scikit_rf(real_data, name):
    network = rl.read_touchstone(real_data / "touchstone" / name)
    (peer := VectorFitting(network)).auto_fit()
    fit = rl.vector_fit(network, order=int(peer.get_model_order(peer.poles)))
    assert fit.error < peer.get_rms_error() / network.nports
    assert (fit.enforce_passivity().status == "active") == name.startswith("190")
