import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ridgeline as rl

POINT = [[1.0, 20.0, 3.0]]


def test_lossless_cell_conserves_energy(device):
    s = rl.MetamaterialCell(loss_tangent=0, points=21)(torch.tensor(POINT, device=device))[0]
    assert_allclose((s.mH @ s).cpu(), np.broadcast_to(np.eye(2), s.shape), atol=1e-10)


def test_bare_slab_matches_airy_formula():
    cell, sine = rl.MetamaterialCell(lengths=(), points=9), np.sin(np.radians(20))
    outside, inside = np.sqrt(1 - sine**2), np.sqrt(3 * (1 - 0.02j) - sine**2)
    r, p = (
        (outside - inside) / (outside + inside),
        np.exp(-2j * np.pi * cell.hz / 299_792_458 * 1.5e-3 * inside),
    )
    assert_allclose(
        cell(POINT)[0, :, :, 0].T, np.array([r * (1 - p**2), (1 - r**2) * p]) / (1 - (r * p) ** 2)
    )


def test_default_discretization_is_converged():
    finer = rl.MetamaterialCell(points=41, harmonics=160, degree=4)(POINT)
    assert np.mean(abs(rl.MetamaterialCell(points=41)(POINT) - finer) ** 2) ** 0.5 < 1e-3


@pytest.mark.parametrize("ohms", [0, 10, 30, 100])
def test_spectrum_matches_published_patch(real_data, ohms):
    ghz, seen = np.loadtxt(
        real_data / "unit_cell_curves" / f"barlevy_patch_digitized_{ohms}ohm.csv", delimiter=","
    ).T
    cell = rl.MetamaterialCell((5,), 10, 0, resistance=ohms, start=0.3e9, stop=29.6e9)
    found = np.interp(ghz * 1e9, cell.hz, abs(cell([[5, 0, 1]])[0, :, 0, 0]))
    assert np.mean((found - seen)[ghz < 29.5] ** 2) ** 0.5 < 0.03


def test_thin_slab_permittivity_is_recovered():
    cell = rl.MetamaterialCell(lengths=(), thickness=0.01, points=5)
    assert_allclose(
        rl.effective_permittivity(cell.hz, cell([[1, 0, 3]]), 0.01), 3 - 0.06j, rtol=1e-4
    )


def test_runs_are_cached_and_grating_lobe_is_rejected():
    cell = rl.MetamaterialCell(points=5)
    assert_allclose(cell.spectra(rl.simulate(cell, POINT).y), cell(POINT))
    assert rl.simulate(cell, POINT).cached == 1
    with pytest.raises(rl.InputError, match="grating lobe"):
        cell([[1, 70, 3]])
