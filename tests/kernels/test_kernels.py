import copy

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from torch.testing import assert_close

import ridgeline as rl
from ridgeline.numerics.manifolds import geoopt


@pytest.mark.parametrize("base", [RBFKernel(2), MaternKernel(), RBFKernel() + PeriodicKernel()])
def test_projected_kernel_matches_base_kernel_on_projected_inputs(draw, base):
    a, b = draw(6, 5), draw(4, 5)
    kernel = rl.ProjectedKernel(base, 5, 2).to(a)
    w = kernel.projection
    assert_close(kernel(a, b).to_dense(), base(a @ w, b @ w).to_dense())
    assert_close(kernel(a, diag=True), base(a @ w).to_dense().diagonal())
    assert isinstance(copy.deepcopy(kernel).projection.manifold, geoopt.Stiefel)


def test_projected_kernel_trains_in_an_exact_gp(draw):
    class Model(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = ScaleKernel(rl.ProjectedKernel(RBFKernel(), 4, 1))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    x = draw(60, 4)
    truth = x.new_tensor([0.5, -0.5, 0.5, 0.5])
    model = Model(x[10:], torch.tanh(x[10:] @ truth)).to(x)
    optimiser = geoopt.optim.RiemannianAdam(model.parameters(), lr=0.1)
    for _ in range(120):
        optimiser.zero_grad()
        (-rl.log_marginal_likelihood(model)).backward()
        optimiser.step()
    found = model.kernel.base_kernel.projection.data[:, 0]
    assert float(found.norm()) == pytest.approx(1)
    assert abs(found @ truth) > 0.999
    assert_close(model.eval()(x[:10]).mean, torch.tanh(x[:10] @ truth), atol=0.05, rtol=0)


def test_a_projection_must_be_orthonormal():
    with pytest.raises(ValueError, match="orthonormal"):
        rl.ProjectedKernel(RBFKernel(), 3, 2, projection=torch.ones(3, 2))
