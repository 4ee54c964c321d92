import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.distributions import Normal, Uniform
from torch.testing import assert_close

import ridgeline as rl

X = torch.tensor(rl.design([(2, 4), (-1, 1)], 30))
Y = torch.stack([(X[:, 0] - 3.2) ** 2 + 0.5 * X[:, 1], 100 * X[:, 1]], 1)
SCATTER = [Uniform(2.0, 4.0), Uniform(-1.0, 1.0)]
NAMES, BOUNDS = ["a", "b"], {"a": (2, 4), "b": (-1, 1)}


def fit_botorch(y, **options):
    botorch = pytest.importorskip("botorch")
    model = botorch.models.SingleTaskGP(
        X, y, input_transform=botorch.models.transforms.Normalize(2), **options
    )
    botorch.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return model


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.double().initialize(
            **{
                "kernel.base_kernel.lengthscale": 2.0,
                "kernel.outputscale": 30.0,
                "likelihood.noise": 2e-4,
            }
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


@pytest.fixture(scope="module", params=["botorch", "gpytorch", "numpy", "torch"])
def model(request):
    if request.param == "botorch":
        return rl.wrap_model(fit_botorch(Y[:, :1]), NAMES)
    if request.param == "gpytorch":
        return rl.wrap_model(PlainGP(X, Y[:, 0]), NAMES)
    square = np.square if request.param == "numpy" else torch.square
    return rl.wrap_model(lambda x: square(x[:, 0] - 3.2) + 0.5 * x[:, 1], BOUNDS)


def test_analyses_match_closed_forms(model):
    curved, straight = 4 / 45 + 0.16 / 3, 0.25 / 3
    result = rl.propagate(model, SCATTER, 20_000)
    assert (result.mean, result.variance) == pytest.approx((1 / 3 + 0.04, curved + straight), 0.04)
    expected = np.array([curved, straight]) / (curved + straight)
    assert_allclose(rl.sensitivity(model, SCATTER, 512).total, expected, atol=0.03)
    assert_allclose(rl.optimize(model, BOUNDS, count=1).x, [[3.2, -1]], atol=0.05)
    options = {"noise": 0.02, "discrepancy": False, "chains": 16, "warmup": 30}
    posterior = rl.calibrate(model, [2.5, 3.5], [0.49 + 0.2, 0.09 + 0.2], {"b": (-1, 1)}, **options)
    assert posterior.theta.mean() == pytest.approx(0.4, abs=0.05)


def test_unsupported_operations_raise_input_error(model, tmp_path):
    with pytest.raises(rl.InputError, match="cannot be saved"):
        model.save(tmp_path)
    with pytest.raises(rl.InputError, match="cannot be refitted"):
        rl.validate(model, X, Y[:, 0])
    if model.is_deterministic:
        with pytest.raises(rl.InputError, match="no uncertainty"):
            rl.suggest(model, None)
    else:
        assert rl.suggest(model, None, 3).shape == (3, 2)


def test_botorch_posterior_is_reproduced_for_each_output():
    original, points = fit_botorch(Y), X[:4] + 0.05
    model, expected = rl.wrap_model(original), original.posterior(points, observation_noise=True)
    assert not original.training and model.training_inputs.allclose(X)
    assert_close(model.predict(points, return_std=True), (expected.mean, expected.variance.sqrt()))
    spread = original.posterior(points).variance.sqrt()
    assert_close(model.sample(2000)(points).std(0), spread, rtol=0.15, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_non_gaussian_posterior_raises_input_error():
    transform = pytest.importorskip("botorch").models.transforms.Log()
    with pytest.raises(rl.InputError, match="one Gaussian for each output"):
        rl.wrap_model(fit_botorch(Y[:, :1] + 1, outcome_transform=transform))


def test_gpytorch_model_is_exact_above_800_runs():
    x = torch.tensor(rl.design([(2, 4), (-1, 1)], 801))
    original = PlainGP(x, x[:, 0].sin())
    cross, gram = (original.kernel(each, x).to_dense().detach() for each in (X, x))
    expected = cross @ torch.linalg.solve(
        gram + original.likelihood.noise.item() * torch.eye(801).double(), x[:, 0].sin()
    )
    assert_close(rl.wrap_model(original).predict(X).mean, expected, atol=1e-6, rtol=0)


def test_function_without_bounds_takes_its_range_from_the_analysis():
    model = rl.wrap_model(lambda x: np.log(x[:, 0] - 100) + x[:, 1], inputs=NAMES)
    scatter = {"a": Uniform(101.0, 102.0), "b": 0}
    limit = rl.Specification([{"quantity": "y", "maximum": np.log(1.3)}])
    assert rl.estimate_yield(model, scatter, limit, 20_000).value == pytest.approx(0.3, abs=0.01)
    best = rl.optimize(model, {"a": (101, 102), "b": (0, 1)}, maximize=True, count=1)
    assert_allclose(best.x, [[102, 1]], atol=1e-3)
    with pytest.raises(rl.InputError, match="range of the function's inputs"):
        rl.calibrate(model, [101.5], [0.5], {"b": Normal(0.0, 1.0)})


def test_projected_kernel_trains_under_botorch():
    botorch = pytest.importorskip("botorch")
    x, direction = (
        torch.tensor(rl.design([(0, 1)] * 4, 40)),
        torch.tensor([0.5, -0.5, 0.5, 0.5]).double(),
    )
    base = pytest.importorskip(
        "botorch.models.utils.gpytorch_modules"
    ).get_covar_module_with_dim_scaled_prior(1)
    kernel = rl.ProjectedKernel(base, 4, 1)
    model = botorch.models.SingleTaskGP(x, (x @ direction).exp()[:, None], covar_module=kernel)
    botorch.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    column = kernel.projection.data[:, 0]
    assert column.norm().item() == pytest.approx(1) and abs(column @ direction) > 0.999
