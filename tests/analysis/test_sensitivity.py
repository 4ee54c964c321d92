import numpy as np
import pytest
import torch
from torch.distributions import Dirichlet, Normal, Uniform

import ridgeline as rl


def test_indices_match_ishigami_closed_form(device):
    x = rl.design([(-np.pi, np.pi)] * 3, 200)
    y = np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2
    model = rl.SubspaceGP(device=device).fit(x, y)
    found = rl.sensitivity(model, [Uniform(-np.pi, np.pi)] * 3, 4096)
    for name, exact in {"first_order": [0.314, 0.442, 0], "total": [0.558, 0.442, 0.244]}.items():
        np.testing.assert_allclose(getattr(found, name), exact, atol=0.03)
        low, high = found.confidence(name)
        assert (low <= exact).all() and (high >= exact).all() and (high - low < 0.15).all()


def test_indices_are_labelled_by_output(polynomial):
    found = rl.sensitivity(polynomial, Normal(torch.zeros(4), 1), 4096)
    linear = np.array([1, 4, 1, 0]) / 6
    np.testing.assert_allclose(found.first_order, np.c_[linear, [0, 0, 0, 0]], atol=0.02)
    for measure in (found.total, found.activity):
        np.testing.assert_allclose(measure, np.c_[linear, [1, 1, 0, 0]], atol=0.02)
    assert found.table().loc["sum"].index[0] == "b"
    assert rl.sensitivity(polynomial, samples=256, output="sum").total.idxmin() == "d"


def test_correlated_inputs_match_kucherenko_indices(polynomial):
    inputs = rl.Inputs([Normal(0, 1)] * 3 + [0], {("a", "b"): 0.6})
    found, variance = rl.sensitivity(polynomial, inputs, 4096, output="sum"), 6 + 4 * 0.6
    first = np.array([(1 + 2 * 0.6) ** 2, (2 + 0.6) ** 2, 1, 0]) / variance
    np.testing.assert_allclose(found.first_order, first, atol=0.01)
    np.testing.assert_allclose(found.total, np.array([0.64, 2.56, 1, 0]) / variance, atol=0.01)


def test_activity_over_the_leading_direction(polynomial):
    inputs = [Normal(1, 0.1), Normal(0, 1), 0, 0]
    found = rl.sensitivity(polynomial, inputs, 1024, output="product", active_dim=1)
    np.testing.assert_allclose(found.activity, [0, 1, 0, 0], atol=0.004)


def test_joint_distribution_without_marginals_raises_input_error(polynomial):
    with pytest.raises(rl.InputError, match="each input's own distribution"):
        rl.sensitivity(polynomial, Dirichlet(torch.ones(4)))
