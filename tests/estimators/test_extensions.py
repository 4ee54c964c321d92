from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import BayesianRidge
from torch.distributions import Normal

import ridgeline as rl
from ridgeline.estimators import base, bayesian, subspace
from ridgeline.inference import model_selection
from ridgeline.kernels.base_kernels import DefaultLink
from ridgeline.models import derivative_gp, sparse

X = np.random.default_rng(0).normal(size=(500, 5))


def error(model, truth, x=X[-200:]):
    return np.mean((model.estimate(x) - truth(x)) ** 2) ** 0.5 / truth(x).std()


def radial(x):
    return np.sin((x[:, :4] ** 2).sum(1) / 2)


def wave(x):
    return np.sin(x[:, 0] + x[:, 1])


class Squares(torch.nn.Module):
    def __init__(self, power=2):
        super().__init__()
        self.power, self.weights = power, torch.nn.Parameter(torch.full((5, 1), 0.3))

    def forward(self, x):
        return x.abs() ** self.power @ self.weights


def round_trip(model, path, **options):
    again = rl.load(model.save(path / "model.safetensors"), **options)
    assert_allclose(again.predict(X[-5:]).std, model.predict(X[-5:]).std, rtol=1e-5)
    assert_allclose(again.estimate(X[-5:]), model.predict(X[-5:]).quantile(0.5), atol=1e-5)
    joint = model.latent(X[-5:])
    assert (
        joint.stddev
        <= model.compute_latent_marginals(torch.tensor(X[-5:], device=model.device_))[1] * 1.001
    ).all()


def test_batched_mean_and_gradient_match_the_members(fitted):
    x = torch.tensor(np.random.default_rng(1).normal(size=(4, 8)), device=fitted.device_)
    torch.testing.assert_close(fitted.compute_latent_mean(x), fitted.latent(x).mean)
    assert torch.autograd.gradcheck(fitted.estimate, x.requires_grad_(), atol=1e-4)


def test_deep_kernel_requires_lower_validation_error(tmp_path):
    model = rl.DeepKernelGP().fit(X[:90], np.c_[radial(X[:90]), wave(X[:90])])
    assert model.nonlinear == [True, False]
    curved = model.output("y0")
    assert error(curved, radial) < 0.3 * error(rl.SubspaceGP().fit(X[:90], radial(X[:90])), radial)
    assert abs(np.corrcoef(curved.transform(X)[:, 0], (X[:, :4] ** 2).sum(1))[0, 1]) > 0.99
    round_trip(model, tmp_path)


def test_custom_network_is_trained_and_required_on_load(tmp_path):
    model = rl.DeepKernelGP(network=Squares()).fit(X[:100], radial(X[:100]))
    assert model.nonlinear and error(model, radial) < 0.3 and model.network.weights[4] == 0.3
    round_trip(model, tmp_path, network=Squares())
    for network, message in ((None, "your own network"), (Squares(3), "not the one")):
        with pytest.raises(rl.ModelFileError, match=message):
            rl.load(tmp_path / "model.safetensors", network=network)


def test_the_bayesian_subspace_covers_the_true_direction(tmp_path):
    x = X[:40, :4]
    y = wave(x) + 0.1 * np.random.default_rng(1).normal(size=40)
    model = rl.BayesianSubspaceGP(active_dim=1, warmup=60).fit(x, y)
    truth, weights = x.std(0) * [1, 1, 0, 0], model.weights(0.99)
    assert model.status == "ok" and model.diagnostics["r_hat"].max() < 1.05
    assert (weights["low"] < truth / np.linalg.norm(truth)).all()
    assert (weights["high"] > truth / np.linalg.norm(truth)).all()
    assert rl.load(model.save(tmp_path / "m")).angles().at[1, "high"] < 10


def test_conjugate_gradients_match_the_dense_process_on_values_and_gradients(draw):
    x, values, slopes, new = draw(6, 3), draw(6), draw(6, 3), draw(2, 3)
    settings = {"length": 1.5, "power": 0.25, "slope_noise": 1e-10, "noise": 1e-10, "steps": 300}
    fit = derivative_gp._fit(x, values, slopes, torch.ones_like(values).bool()[None], settings)

    def kernel(a, b):
        return 1 + (1 + ((a - b) @ fit.metric[0]).square().sum()) ** -0.5

    def stacked(function, points):
        return torch.cat(
            [part for p in points for part in (function(p)[None], torch.func.jacrev(function)(p))]
        )

    def row(a):
        return stacked(lambda b: kernel(a, b), x)

    dense = torch.cat([part for a in x for part in (row(a)[None], torch.func.jacrev(row)(a).mT)])
    trend = slopes.mean(0)
    data = torch.cat([(values - x @ trend)[:, None], slopes - trend], 1).flatten()
    expected = torch.stack([row(a) for a in new]) @ torch.linalg.solve(dense, data) + new @ trend
    torch.testing.assert_close(fit(x, new)[0], expected, rtol=1e-3, atol=1e-3)


def test_gradients_of_some_runs_reduce_the_error(tmp_path):
    simulator = rl.Quadratic(5, 4)
    y, slopes = simulator.value_and_gradient(X[:14])
    slopes[::3] = np.nan
    model = rl.SubspaceGP().fit(X[:14], y, gradients=slopes)
    assert error(model, simulator) < 0.3 * error(rl.SubspaceGP().fit(X[:14], y), simulator)
    round_trip(model, tmp_path)


def test_many_runs_use_inducing_points_and_resume_to_the_same_result(tmp_path, monkeypatch):
    for module, name, value in (
        (base, "MAX_RUNS", 200),
        (subspace, "MAX_RUNS", 200),
        (model_selection, "_SUBSET", 80),
        (sparse, "_INDUCING", 60),
    ):
        monkeypatch.setattr(module, name, value)
    random = np.random.default_rng(1)
    y, passes = wave(x := random.normal(size=(5000, 5))) + 0.1 * random.normal(size=5000), []

    def interrupt(progress):
        passes.extend([progress] * (progress.stage == "inducing points"))
        if len(passes) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rl.SubspaceGP(checkpoints=tmp_path).fit(x, y, callback=interrupt)
    passes.append(None)
    model = rl.SubspaceGP(checkpoints=tmp_path).fit(x, y, callback=interrupt)
    assert len(passes) == sparse.PASSES + 1 and model.summary["y"].runs == 5000
    assert_allclose(model.estimate(X), rl.SubspaceGP().fit(x, y).estimate(X), atol=1e-9)
    assert error(model, wave) < 0.03
    assert np.median(model.predict(X).std) == pytest.approx(0.1, rel=0.05)
    assert model.predict(X[:1] + 8).std > 0.15
    round_trip(model, tmp_path)


def test_the_linear_model_is_bayesian_ridge_regression():
    x = (X[:50] - X[:50].mean(0)) / X[:50].std(0)
    expected = BayesianRidge().fit(x, wave(x)).predict(X[-5:])
    assert_allclose(rl.LinearModel().fit(x, wave(x)).estimate(X[-5:]), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("deep_kernel_gp", radial),
        ("bayesian_subspace_gp", wave),
        ("ard_gp", wave),
        ("guided", rl.Quadratic(5, 4)),
        ("sparse", wave),
        ("linear", lambda x: x[:, 0]),
    ],
)
def test_format_1_file_loads_and_supports_every_analysis(name, truth):
    model = rl.load(Path(__file__).parents[1] / "data" / f"{name}_format_1.safetensors")
    assert error(model, truth) < 0.3
    scatter, points = Normal(torch.zeros(5), 0.7), 0.7 * X
    assert abs(rl.propagate(model, points).mean - truth(points).mean()) < 0.1 * truth(X).std()
    assert rl.sensitivity(model, scatter, 16).total.sum() > 0.3
    measured = truth(np.c_[np.full(12, -0.6), points[:12, 1:]])
    post = rl.calibrate(model, points[:12, 1:], measured, {0: (-1.2, 0)}, chains=12, warmup=20)
    assert post.theta.mean() == pytest.approx(-0.6, abs=0.2)


def test_a_deep_kernel_regresses_curves(tmp_path):
    def curves(x):
        return radial(x)[:, None] * np.linspace(1, 2, 5)

    model = rl.CurveSurrogate(regressor="deep_kernel").fit(X[:90], curves(X[:90]))
    assert error(rl.load(model.save(tmp_path)), curves) < 0.2
    assert model.sample(2)(X[:3]).shape == (2, 3, 5)
    with pytest.raises(rl.InputError, match="deep_kernel"):
        rl.CurveSurrogate(regressor="deep").fit(X[:90], curves(X[:90]))


def test_sampler_parameterisation_preserves_the_prior(draw):
    """Its potential against the prior's density and autograd's Jacobian, for W turned at will."""
    target = bayesian._SubspaceLogPosterior(draw(8, 3), draw(8), draw(3, 2), DefaultLink())

    def natural(position):
        hyper = target.hyper(position[None])[0]
        matrix, rows = target.basis.mT @ hyper.directions[0], hyper.log_row_variance[0]
        level = target.centre[0] + target.width[0] * position[-6]
        others = hyper.log_link_variance, hyper.log_rest_variance, hyper.log_noise_variance
        scalars = level[None], hyper.log_relevance[0, :1] - rows[0], *others, hyper.link[0]
        return torch.cat([matrix[tuple(target.places)], rows, *scalars])

    def excess(position):
        entries, rows, scalars = natural(position).split(target.sizes)
        hyper, potential = target.hyper(position[None])
        density = Normal(0, ((rows + scalars[0]) / 2).exp()[:, None]).log_prob(hyper.directions)
        density = density.sum() + Normal(target.centre, target.width).log_prob(scalars).sum()
        volume = torch.autograd.functional.jacobian(natural, position).slogdet()[1]
        turn = entries[0].log()  # the first row's circle, as in Bartlett's decomposition
        return potential[0] + density - rows.square().sum() / 2 + volume + turn

    torch.testing.assert_close(*map(excess, 0.5 * draw(2, sum(target.sizes))))
