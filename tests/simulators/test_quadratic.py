import numpy as np
import torch

import ridgeline as rl


def test_output_is_quadratic_in_active_variables():
    simulator, x = rl.Quadratic(6, 2, seed=3), np.random.default_rng(0).normal(size=(4, 6))
    w, alpha, beta, gamma = (part.numpy() for part in simulator.coefficients)
    np.testing.assert_allclose(simulator(x), [alpha + beta @ z + z @ gamma @ z for z in x @ w])
    np.testing.assert_allclose(w.T @ w, np.eye(2), atol=1e-14)


def test_gradient_matches_autograd(draw):
    x = draw(5, 6).requires_grad_()
    value, gradient = rl.Quadratic(6, 3).value_and_gradient(x)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), x)[0])
