import numpy as np
import pytest
import scipy.optimize

import ridgeline as rl

HZ = np.linspace(1e9, 10e9, 121)
DENSE = np.r_[0, np.geomspace(1e6, 1e13, 40_000)]


def gains(fit, hz):
    return np.linalg.svd(fit.evaluate(hz), compute_uv=False)[:, 0]


def test_narrow_band_edges_match_closed_form():
    quality, peak = 1e4, 1.001
    s = peak / (1 + 1j * quality * (HZ / 5.02e9 - 5.02e9 / HZ))
    found, detuning = rl.vector_fit(HZ, s, 2).passivity(), (peak**2 - 1) ** 0.5 / (2 * quality)
    expected = 5.02e9 * (np.hypot(1, detuning) + np.array([-detuning, detuning]))
    np.testing.assert_allclose(found.bands, [expected], atol=100)
    assert found.gains == pytest.approx([peak])


@pytest.mark.parametrize("seed", range(4))
def test_violation_bands_match_a_dense_sweep(resonant, seed):
    s = 1.5 * resonant(HZ, entries=(3, 3), seed=seed)[0][0]
    slope = (seed == 3) * 1e-11j * HZ[:, None, None]
    fit = rl.vector_fit(HZ, s + slope, 6, proportional=seed == 3)
    bands = fit.passivity().bands
    inside = ((bands[:, :1] <= DENSE) & (bands[:, 1:] >= DENSE)).any(0)
    assert inside.any() and (inside == (gains(fit, DENSE) > 1)).all()
    done = fit.enforce_passivity(force=True)
    assert done.fit.passivity().passive and gains(done.fit, DENSE).max() <= 1
    misfit = np.sqrt(np.mean(np.abs(done.fit.evaluate(HZ) - s - slope) ** 2))
    assert done.error_after == done.fit.error == pytest.approx(misfit)


def test_lossless_device_is_passive():
    s = (1 - 1j * HZ / 4e9) / (1 + 1j * HZ / 4e9)
    assert rl.vector_fit(HZ, s).enforce_passivity().status == "passive"


def test_enforcement_error_is_no_worse_than_a_general_solver(resonant):
    s = resonant(HZ, pairs=2)[0][0]
    s *= 1.08 / np.abs(s).max()
    fit = rl.vector_fit(HZ, s, 4)
    done = fit.enforce_passivity()

    def basis(hz):
        terms = 1e9 / (2j * np.pi * hz[:, None] - fit.poles)
        return np.c_[
            terms[:, ::2] + terms[:, 1::2], 1j * (terms[:, ::2] - terms[:, 1::2]), 1 + 0 * hz
        ]

    wide = basis(np.linspace(0, 3e10, 1500))
    peer = scipy.optimize.minimize(
        lambda c: 1e3 * np.mean(np.abs(basis(HZ) @ c - s) ** 2),
        np.zeros(5),
        constraints={"type": "ineq", "fun": lambda c: 1 - np.abs(wide @ c) ** 2},
    )
    assert done.status == "enforced" and done.error_after < 1.05 * (peer.fun / 1e3) ** 0.5


def test_enforcement_leaves_an_amplifier_active():
    s = np.zeros((121, 2, 2), complex)
    s[:, 1, 0] = 1.1 / (1 + 1j * HZ / 8e9)
    done = rl.vector_fit(HZ, s).enforce_passivity()
    assert done.status == "active" and done.fit.error < 1e-8 and not done.before.passive
