import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from torch import distributions as d

import ridgeline as rl

STANDARD = d.Normal(torch.zeros(4), 1)


def test_statistics_match_closed_forms(polynomial):
    state = torch.get_rng_state()
    out, exact = rl.propagate(polynomial, STANDARD, output="sum"), scipy.stats.norm(0, 6**0.5)
    assert (torch.get_rng_state() == state).all() and out.samples.shape == (100_000,)
    checks = [
        (out.mean, out.confidence("mean", level=0.999), 0),
        (out.variance, out.confidence("variance", level=0.999), 6),
        (out.quantile(0.99), out.confidence("quantile", 0.99, level=0.999), exact.ppf(0.99)),
        (
            out.probability(above=6),
            out.confidence("probability", above=6, level=0.999),
            exact.sf(6),
        ),
    ]
    for value, (low, high), truth in checks:
        assert low <= min(value, truth) and max(value, truth) <= high
        assert high - low < 0.04 * max(truth, 1.5)
    grid, density = out.density()
    assert np.abs(density - exact.pdf(grid)).max() < 0.005
    assert out.probability(above=-1, below=1) == pytest.approx(1 - 2 * exact.sf(1), abs=0.005)
    assert out.probability(above=99) == 0 < out.confidence("probability", above=99)[1] < 1e-4


def test_joint_density_of_two_outputs(polynomial):
    out = rl.propagate(polynomial, {"a": d.Normal(0, 1), "b": 0.5, "c": d.Normal(0, 1), "d": 0})
    first, second, density = out.joint_density("sum", "product")
    exact = scipy.stats.multivariate_normal([1, 0], [[2, 0.5], [0.5, 0.25]])
    expected = exact.pdf(np.stack(np.meshgrid(first, second, indexing="ij"), -1))
    assert np.abs(density - expected).max() < 0.1 * expected.max()
    table = out.table(above=[1, np.nan])
    assert table.at[("sum", "probability_above"), "value"] == pytest.approx(0.5, abs=0.01)
    assert ("product", "probability_above") not in table.index


COVARIANCE = torch.eye(4).index_put((torch.tensor([0, 1]), torch.tensor([1, 0])), torch.tensor(0.5))
BY_NAME = dict.fromkeys("dcba", d.Normal(0, 1))
MATRIX = pd.DataFrame([[1, 0.5], [0.5, 1]], ["b", "a"], ["b", "a"])


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"),
    [
        (d.MultivariateNormal(torch.zeros(4), COVARIANCE), 0, 8),
        (rl.Inputs(BY_NAME, {("a", "b"): 0.5}), 0, 8),
        (rl.Inputs(BY_NAME, MATRIX), 0, 8),
        (rl.Inputs(BY_NAME, COVARIANCE), 0, 6),  # a bare matrix follows the dict: d with c
        (rl.Inputs(BY_NAME, {("a", "c"): 1}), 0, 4),
        (d.Independent(d.Uniform(torch.zeros(4), 1), 1), 1, 0.5),
        (d.Beta(torch.full((4,), 2.0), 2), 1, 0.3),
        (d.Dirichlet(torch.ones(4)), 0.5, 0.25),
        ([d.Gamma(2, 4), scipy.stats.uniform(0, 1), d.Bernoulli(0.5), 0], 1, 1 / 8 + 1 / 3 + 1 / 4),
        (np.random.default_rng(0).normal(size=(30_000, 4)), 0, 6),
    ],
)
def test_supported_distribution_formats(polynomial, distribution, mean, variance):
    state = torch.get_rng_state()
    out = rl.propagate(polynomial, distribution, 30_000, output=lambda y: y[:, 0])
    assert (torch.get_rng_state() == state).all()
    assert out.mean == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert out.variance == pytest.approx(variance, rel=0.03)


def test_intervals_match_the_full_posterior(ridge, device):
    model = rl.SubspaceGP(device=device).fit(*ridge(45))
    x = np.random.default_rng(1).normal(size=(4000, 8))
    out, draws = rl.propagate(model, x), model.sample(300)(x)
    assert out.surrogate_std == pytest.approx(draws.var(0).mean() ** 0.5, rel=0.1)
    assert out.total_std == pytest.approx(draws.std(), rel=0.05)
    for found, brute in [
        (out.confidence("mean"), draws.mean(1)),
        (out.confidence("quantile", 0.9), np.quantile(draws, 0.9, axis=1)),
        (out.confidence("probability", above=1), (draws > 1).mean(1)),
    ]:
        low, high = np.quantile(brute, [0.025, 0.975])
        np.testing.assert_allclose(found, (low, high), atol=0.35 * (high - low))


def test_extrapolated_samples_are_counted(polynomial):
    edge = float(polynomial.training_inputs[:, 3].max())
    out = rl.propagate(polynomial, [0, 0, 0, d.Uniform(edge - 3, edge + 1)], 20_000)
    assert out.outside == out.outside_by_input["d"] == pytest.approx(0.25, abs=0.01)
    assert rl.propagate(polynomial, [1, 1, 1, 1], 10).std.max() < 1e-9


@pytest.mark.parametrize(
    ("distribution", "options", "message"),
    [
        (d.Normal(torch.zeros(3), 1), {}, "3 inputs, but the model has 4"),
        (d.Normal(0, 1), {}, "1 input, but"),
        ([d.Normal(0, 1)] * 5, {}, "5 inputs"),
        (dict.fromkeys("abc", 0), {}, "lacks the inputs 'd'"),
        (dict.fromkeys("abcde", 0), {}, "names 'e'"),
        ([0, 0, 0, "normal"], {}, "of 'd' is 'normal'"),
        (np.zeros((9, 3)), {}, "3 columns"),
        (rl.Inputs(BY_NAME, {("a", "b"): 2}), {}, "from -1 to 1"),
        (rl.Inputs(BY_NAME, {("a", "b"): 0.9, ("a", "c"): 0.9}), {}, "contradict"),
        (STANDARD, {"samples": 10**12}, "number of samples"),
        (STANDARD, {"output": "drag"}, "no output 'drag'"),
        (STANDARD, {"output": torch.sum}, "a value for each row"),
        (STANDARD, {"output": torch.log}, "not finite"),
    ],
)
def test_invalid_arguments_raise_input_error(polynomial, distribution, options, message):
    with pytest.raises(rl.InputError, match=message):
        rl.propagate(polynomial, distribution, **options)
