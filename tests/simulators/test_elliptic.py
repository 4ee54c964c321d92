import numpy as np
import pytest

import ridgeline as rl
from ridgeline.simulators.karhunen_loeve import ExponentialField


def manufactured_error(cells):
    """u = sin(πs/2) sin(πt) meets the boundary conditions; the source is −∇·(a∇u)."""
    pde, x, step = rl.EllipticPDE(terms=6, cells=cells), np.linspace(-1, 1, 6), 1e-4

    def a(s, t):
        left, right = pde.field.factors(s, t)
        return np.exp((left * x) @ right.T)

    def u(s, t):
        return np.outer(np.sin(np.pi * s / 2), np.sin(np.pi * t))

    c = pde.centres
    source = sum(
        a(c + ds / 2, c + dt / 2) * (u(c, c) - u(c + ds, c + dt)) / step**2
        for ds, dt in ((step, 0), (-step, 0), (0, step), (0, -step))
    )
    return np.abs(pde.solution(x, source) - u(c, c)).max()


def test_manufactured_solution_converges_at_second_order():
    coarse, odd, fine = map(manufactured_error, (20, 31, 40))
    assert fine < odd < coarse and fine < 1e-3 and coarse / fine == pytest.approx(4, abs=0.3)


def test_uniform_medium_matches_series_solution():
    k = np.arange(1, 200, 2) * np.pi
    expected = (8 / k**4 * (1 - 1 / np.cosh(k))).sum()
    assert rl.EllipticPDE()(np.zeros((1, 100)))[0] == pytest.approx(expected, rel=5e-4)


@pytest.mark.parametrize("length", [1, 0.1, 0.01])
def test_adjoint_gradient_matches_finite_differences(length):
    pde, x = rl.EllipticPDE(length, 12, 16), np.random.default_rng(0).normal(size=(1, 12))
    differences = (pde(x + 1e-5 * np.eye(12)) - pde(x - 1e-5 * np.eye(12))) / 2e-5
    np.testing.assert_allclose(pde.value_and_gradient(x)[1][0], differences, atol=1e-10)


def test_field_modes_match_dense_covariance_eigenvectors():
    s, field = (np.arange(400) + 0.5) / 400, ExponentialField(0.3, 20)
    kernel = np.exp(-np.abs(s[:, None] - s) / 0.3) / 400
    values = np.linalg.eigvalsh(kernel)
    expected = np.sort(np.outer(values, values).ravel())[:-21:-1]
    np.testing.assert_allclose(field.variances, expected, rtol=1e-3)
    left, right = field.factors(s, s)
    moved = np.einsum("sk,tk->k", (kernel @ left) * left, (kernel @ right) * right) / 400**2
    np.testing.assert_allclose(moved, field.variances**2, rtol=1e-3)
