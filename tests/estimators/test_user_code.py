"""A user's kernel priors, network and subclass, and derivatives of what they fit."""

import gc

import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import ridgeline as rl
from ridgeline.kernels.base_kernels import KernelLink

X, NEW = np.split(np.random.default_rng(0).uniform(-1, 1, (90, 3)), [50])


def compute_truth(x):
    return np.sin(2 * x[:, 0] + x[:, 1]) + 0.5 * x[:, 2] ** 2


def build_kernel(prior):
    kernel = gpytorch.kernels.RQKernel()
    kernel.register_prior("alpha_prior", prior, "alpha")
    return kernel


@pytest.mark.parametrize("alpha", [0.2, 20.0])
@pytest.mark.parametrize(
    "estimator", [rl.SubspaceGP(), rl.MaximumLikelihoodGP(active_dim=1, rounds=5, starts=1)]
)
def test_kernel_prior_holds_in_every_member(estimator, alpha, device):
    kernel = build_kernel(gpytorch.priors.NormalPrior(alpha, alpha / 1000))
    model = estimator.set_params(kernel=kernel, device=device).fit(X[:25], compute_truth(X[:25]))
    for member in model.modules:
        (fitted,) = (each for each in member.ridge.modules() if isinstance(each, type(kernel)))
        assert fitted.alpha.item() == pytest.approx(alpha, rel=0.01)


def test_kernel_prior_with_its_jacobian_is_a_density_of_the_raw_parameter():
    kernel = build_kernel(gpytorch.priors.GammaPrior(3.0, 2.0))
    kernel.raw_lengthscale.requires_grad_(False)
    raw = torch.linspace(-12, 12, 200, dtype=torch.float64)
    density = KernelLink(kernel, raw).compute_log_prior(raw[:, None], with_jacobian=True).exp()
    assert torch.trapezoid(density, raw).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("estimator", [rl.ARDGP, rl.LinearModel])
def test_baseline_rejects_a_kernel(estimator):
    with pytest.raises(rl.InputError, match="takes no kernel"):
        estimator(kernel=gpytorch.kernels.RBFKernel()).fit(X, compute_truth(X))


@pytest.mark.parametrize("kind", ["scalar", "curve", "kernel"])
def test_hessians_match_differences_of_gradients(kind, device):
    y = compute_truth(X) + 0.01 * np.random.default_rng(1).normal(size=len(X))
    if kind == "curve":
        model = rl.CurveSurrogate(device=device).fit(X, np.outer(y, [1, 2, 3]) + X**2)
    else:
        kernel = gpytorch.kernels.RQKernel() if kind == "kernel" else None
        model = rl.SubspaceGP(kernel=kernel, active_dim=1, device=device).fit(X, y)
    point, steps = torch.tensor(NEW[0], device=device), 1e-3 * torch.eye(3, device=device).double()
    for function in (
        lambda x: model.estimate(x[None]).sum(),
        lambda x: model.predict(x[None]).mean.sum(),
    ):
        changes = [jacobian(function, point + h) - jacobian(function, point - h) for h in steps]
        expected = torch.stack(changes) / 2e-3
        assert expected.abs().max() > 0.5
        assert_close(
            hessian(function, point), expected, atol=2e-3 * expected.abs().max().item(), rtol=0
        )


def test_second_derivative_of_a_vector_fit_raises():
    hz, quality = (
        torch.linspace(1e9, 5e9, 41).double(),
        torch.tensor(10.0).double().requires_grad_(),
    )
    poles = rl.VectorFit(hz, 2)(1 / (1 + 1j * quality * (hz / 3e9 - 3e9 / hz))).poles
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(poles.real[0], quality, create_graph=True)


def test_subclass_reloads_as_itself_or_raises(tmp_path):
    class ShiftedGP(rl.ARDGP):
        def decode(self, latent):
            return super().decode(latent) + 100

    path = ShiftedGP().fit(X, compute_truth(X)).save(tmp_path)
    assert_allclose(
        rl.load(path).estimate(NEW), rl.ARDGP().fit(X, compute_truth(X)).estimate(NEW) + 100
    )
    del ShiftedGP
    gc.collect()
    with pytest.raises(rl.ModelFileError, match=r"ShiftedGP.*Import"):
        rl.load(path)


@pytest.mark.parametrize(("run_count", "optimizer"), [(20, "rmsprop"), (50, torch.optim.NAdam)])
def test_user_network_is_trained_and_predicts(run_count, optimizer, tmp_path):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    x, steps = X[:run_count], []
    model = rl.DeepKernelGP(network=network, optimizer=optimizer, learning_rate=0.01, steps=25)
    model.fit(x, compute_truth(x), callback=steps.append)
    training = [step for step in steps if step.stage == "feature network"]
    assert len(training) == 25 and training[-1].loss < training[0].loss
    assert training[-1].traces["log_noise_variance"] < training[0].traces["log_noise_variance"]
    assert 0 < max(step.traces.get("subspace_angle", 0) for step in steps) <= 90
    assert model.nonlinear and model.transform(NEW).shape == (len(NEW), model.active_dim)
    features = model.feature_map(x)
    assert all(
        torch.cdist(each.train_inputs[0], features).amin(1).max() < 1e-6 for each in model.modules
    )
    assert_allclose(
        rl.load(model.save(tmp_path), network=network).estimate(NEW), model.estimate(NEW)
    )


def test_overfitted_network_is_used_with_a_warning():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.Linear(10, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )
    x = np.random.default_rng(0).uniform(-1, 1, (50, 10))
    y = x[:, 0] + 0.3 * np.random.default_rng(2).normal(size=len(x))
    with pytest.warns(UserWarning, match="held-out error with network"):
        assert rl.DeepKernelGP(network=network).fit(x, y).nonlinear


def test_deep_kernel_finds_a_product_of_periodic_factors():
    x, simulator = np.random.default_rng(3).normal(size=(500, 8)), rl.Curved("product", 8)
    y = simulator(x)
    deep, linear = (
        1 - kind().fit(x[:200], y[:200]).score(x[200:], y[200:])
        for kind in (rl.DeepKernelGP, rl.SubspaceGP)
    )
    assert deep < 0.5 * linear
