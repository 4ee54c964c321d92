"""The calibration's densities and predictions, against dense computations."""

import numpy as np
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose
from torch.distributions import Beta, Gamma, LogNormal, MultivariateNormal, Normal

import ridgeline as rl
from ridgeline.calibration import joint
from ridgeline.calibration.priors import read_priors
from ridgeline.inference.mcmc import sample_chains
from ridgeline.inference.modes import find_modes


def simulator(x, theta):
    return np.sin(3 * x * theta) + theta * x


@pytest.fixture(scope="module")
def model():
    x = rl.design([(0, 1), (0.5, 1.5)], 16)
    return rl.SpatialTemporalGP(device="cpu").fit(x, simulator(*x.T)[:, None] * [1, 2])


@pytest.mark.parametrize("trend", [False, True])
def test_marginalized_regression_equals_wide_prior_limit(draw, trend):
    runs, seen, new = draw(9, 3), draw(5, 3), draw(4, 3)
    first, second, data = draw(3, 3).tril() / 3, draw(2, 2).tril() / 3, draw(14)
    hyper = joint.Hyperparameters(*runs.new_tensor([0.3, -1.0, 0.0]), first, second)
    everything = torch.cat([runs, seen, new])
    real = torch.arange(18, device=runs.device) >= 9

    def kernel(points, shape):
        away = points[:, None] - points
        return (-(away @ shape @ shape.mT * away).sum(2)).exp()

    own = real[:, None] * real
    ones = torch.cat([torch.ones_like(everything[:, :1]), everything], 1)
    wide = 1e7 * (ones @ ones.mT + trend * own * (ones[:, :3] @ ones[:, :3].mT))
    dense = np.exp(0.3) * kernel(everything, first) + np.exp(-1) * own * kernel(
        everything[:, :2], second
    )
    noise = 0.01 * torch.eye(14).to(runs)
    full, cross = (dense + wide)[:14, :14] + noise, (dense + wide)[:14, 14:]
    expected = MultivariateNormal(0 * data, full, validate_args=False).log_prob(data)
    expected += 7 * np.log(2 * np.pi) + (4 + 3 * trend) / 2 * np.log(1e7)

    known, asked = (joint.Points(everything[k], 2, real[k]) for k in (slice(14), slice(14, 18)))
    marginal = joint.MarginalizedRegression(
        joint.compute_covariance(hyper, known, known) + noise,
        joint.build_regressors(known, trend),
        data,
    )
    mean, variance = marginal.compute_predictive_moments(
        joint.compute_covariance(hyper, known, asked),
        joint.build_regressors(asked, trend),
        dense.diagonal()[14:],
    )
    gain = torch.linalg.solve(full, cross)
    torch.testing.assert_close(marginal.log_density(), expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(mean, gain.mT @ data, rtol=1e-3, atol=1e-3)
    left = ((dense + wide)[14:, 14:] - cross.mT @ gain).diagonal()
    torch.testing.assert_close(variance, left, rtol=1e-3, atol=1e-3)


def test_bartlett_potential_equals_wishart_density(draw):
    def entries(scores):
        factor, _ = joint.decode_bartlett_factor(scores, 3, 0.3)
        return (factor @ factor.mT)[tuple(torch.tril_indices(3, 3))]

    gaps = []
    for scores in draw(3, 6):
        factor, potential = joint.decode_bartlett_factor(scores, 3, 0.3)
        volume = torch.autograd.functional.jacobian(entries, scores).slogdet()[1]
        density = scipy.stats.wishart(5, 0.3 * np.eye(3)).logpdf((factor @ factor.mT).cpu().numpy())
        gaps.append(float(potential + volume) + density)
    assert_allclose(gaps, gaps[0], atol=1e-9)


def test_posterior_and_predictions_match_dense_quadrature(model):
    x, new, prior = np.linspace(0.1, 0.9, 6), np.array([0.05, 0.5]), Normal(1.0, 0.25)
    y = simulator(x, 1.1)[:, None] * [1, 2] + 0.03 * np.random.default_rng(0).normal(size=(6, 2))
    post = rl.calibrate(model, x, y, {1: prior}, noise=0.03, discrepancy=False, chains=64)
    likelihood, both = post._likelihood, torch.tensor(np.r_[x, new])

    def at(theta):
        return torch.stack([both, torch.full_like(both, theta)], 1)

    # The two latents are the two values, so the covariance has a block for each.
    draws = [at(float(theta)) for theta in likelihood.reference.draws]
    covariance = sum(model.compute_latent_covariance(each, each) for each in draws) / len(draws)
    covariance.diagonal(0, 1, 2).copy_(
        sum(model.compute_latent_marginals(each)[1] ** 2 for each in draws) / 4
    )
    seen = covariance[:, :6, :6] + 0.03**2 * torch.eye(6)
    grid = torch.linspace(0.8, 1.4, 601, dtype=torch.float64)
    means = torch.stack([model.estimate(at(theta)).mT for theta in grid])
    residuals = torch.tensor(y).mT - means[..., :6]
    weights = (
        MultivariateNormal(0 * residuals, seen).log_prob(residuals).sum(1) + prior.log_prob(grid)
    ).softmax(0)
    mean, std = weights @ grid, (weights @ (grid - weights @ grid) ** 2).sqrt()
    assert abs(post.theta.mean() - mean) < 0.06 * std
    assert post.theta.std() == pytest.approx(float(std), rel=0.05)

    gain = torch.linalg.solve(seen, covariance[:, :6, 6:])
    given = means[..., 6:] + (residuals[:, :, None] @ gain)[:, :, 0]
    centre = torch.tensordot(weights, given, 1)
    variance = (covariance[:, 6:, 6:] - covariance[:, 6:, :6] @ gain).diagonal(0, 1, 2)
    spread = (variance + torch.tensordot(weights, (given - centre) ** 2, 1)).sqrt()
    found = post.predict(new)
    assert (abs(found.mean - centre.mT.numpy()) < 0.1 * spread.mT.numpy()).all()
    assert_allclose(found.std, spread.mT, rtol=0.25)


def test_chains_recover_weights_of_separated_modes():
    def potential(x):
        left, right = Normal(-2.0, 0.02).log_prob(x[:, 0]), Normal(1.0, 0.1).log_prob(x[:, 0])
        return x[:, 1] ** 2 / 2 - torch.logaddexp(left + np.log(0.2), right + np.log(0.8))

    modes = find_modes(potential, torch.tensor([[-2.1, 0.3], [1.2, -1]], dtype=torch.float64))
    options = {"chains": 32, "warmup": 20, "draws": 60, "extend": False, "jumps": True, "seed": 0}
    draws = sample_chains(potential, modes, **options).positions[..., 0]
    assert (draws < 0).double().mean() == pytest.approx(0.2, abs=0.04)
    assert draws[draws < 0].std() == pytest.approx(0.02, rel=0.15)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        ((0.6, 1.2), scipy.stats.uniform(0.6, 0.6)),
        (LogNormal(0.0, 0.3), scipy.stats.lognorm(0.3)),
        (Beta(5.0, 1.5), scipy.stats.beta(5, 1.5)),
        (Gamma(20.0, 20.0), scipy.stats.gamma(20, scale=0.05)),
        (scipy.stats.triang(0.3, 0.5), scipy.stats.triang(0.3, 0.5)),
    ],
)
def test_sampler_coordinates_preserve_prior_cdf(model, prior, reference):
    priors = read_priors({1: prior}, model)
    scores, potential = priors.scores(torch.linspace(-7, 7, 20_001, dtype=torch.float64)[:, None])
    levels = (-potential).softmax(0).cumsum(0)
    assert_allclose(reference.cdf(priors(scores)[:, 0]), levels, atol=2e-3)


def test_callback_receives_sampler_traces():
    def potential(x):
        # Trajectories that cross the discontinuity diverge.
        return x.square().sum(1) / 2 + 1e4 * (x[:, 0] > 1)

    steps, modes = [], find_modes(potential, torch.zeros(1, 2, dtype=torch.float64))
    options = {"chains": 4, "warmup": 20, "draws": 40, "extend": False, "jumps": True, "seed": 0}
    chains = sample_chains(potential, modes, **options, callback=steps.append)
    assert torch.equal(chains.positions, sample_chains(potential, modes, **options).positions)
    warmup, sampling = ([step.traces for step in part] for part in (steps[:20], steps[20:]))
    assert len({traces["step_size"] for traces in warmup}) > 10
    assert len({traces["step_size"] for traces in sampling}) == 1
    expected_means = [potential(each).mean() for each in chains.positions.unbind(1)]
    assert_allclose([traces["mean_potential"] for traces in sampling], expected_means)
    counts = [traces["divergence_count"] for traces in sampling]
    assert counts == chains.diverged.cumsum(0).tolist() and counts[-1] > 0
