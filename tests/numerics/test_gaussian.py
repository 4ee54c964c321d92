import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel
from torch.testing import assert_close

import ridgeline as rl
from ridgeline.kernels.stationary import inverse_multiquadric, squared_exponential
from ridgeline.numerics.gaussian import cholesky, gaussian_density, inverse_, solve
from ridgeline.numerics.manifolds import orthonormalise


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, batch, projection=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
        self.kernel = ScaleKernel(kernel, batch_shape=batch)
        self.projection = projection

    def forward(self, x):
        z = x if self.projection is None else x @ orthonormalise(self.projection)[0]
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(z))


@pytest.mark.parametrize("base", [RBFKernel, MaternKernel])  # the fused path and the general one
@pytest.mark.parametrize(("count", "batch"), [(1, ()), (40, ()), (40, (3,)), (801, ())])
def test_value_and_gradient_match_plain_gpytorch(draw, base, count, batch):
    x, y, batch = draw(count, 6), draw(*batch, count), torch.Size(batch)
    kernel = rl.ProjectedKernel(base(ard_num_dims=2, batch_shape=batch), 6, 2)
    ours = Model(x, y, kernel, batch).to(x)
    projection = torch.nn.Parameter(kernel.projection.data.clone())
    plain = Model(x, y, base(ard_num_dims=2, batch_shape=batch), batch, projection).to(x)
    pairs = [
        {name.rpartition(".")[2]: value for name, value in model.named_parameters()}
        for model in (ours, plain)
    ]
    for name in pairs[0].keys() - {"projection"}:
        pairs[0][name].data = 0.5 * draw(*pairs[0][name].shape)
        pairs[1][name].data = pairs[0][name].data.clone()

    value = rl.log_marginal_likelihood(ours)
    with gpytorch.settings.fast_computations(False, False, False):
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(plain.likelihood, plain)
        expected = count * mll(plain(x), y)
    assert_close(value, expected, rtol=1e-10, atol=1e-10)
    mixture = draw(*batch)
    (mixture * (value + expected)).sum().backward()
    for name, parameter in pairs[0].items():
        assert_close(parameter.grad, pairs[1][name].grad, rtol=1e-6, atol=1e-7)


def test_starts_can_share_their_targets(draw):
    x, y, batch = draw(20, 5), draw(20), torch.Size([3])
    kernel = rl.ProjectedKernel(RBFKernel(batch_shape=batch), 5, 2)
    together = rl.log_marginal_likelihood(Model(x, y, kernel, torch.Size()).to(x))
    for value, projection in zip(together, kernel.projection.data, strict=True):
        alone = rl.ProjectedKernel(RBFKernel(), 5, 2, projection=projection)
        assert_close(value, rl.log_marginal_likelihood(Model(x, y, alone, torch.Size()).to(x)))


@pytest.mark.parametrize("kernel", [squared_exponential, inverse_multiquadric])
def test_gradients_match_finite_differences(draw, kernel):
    def loss(z, log_variance, log_noise, residual):
        arguments = kernel(z, z, log_variance), log_noise.exp(), residual
        return gaussian_density(*arguments).log_density, solve(*arguments)

    values = [t.requires_grad_() for t in (draw(2, 6, 3), draw(2), draw(2, 1), draw(2, 6))]
    assert torch.autograd.gradcheck(loss, values)
    points = (values[0], draw(2, 4, 3).requires_grad_(), values[1])
    assert torch.autograd.gradcheck(kernel, points)
    assert torch.autograd.gradgradcheck(kernel, points)


def test_covariances_match_gpytorch(draw):
    a, b, log_variance = draw(7, 3), draw(5, 3), draw()
    rbf, rational = RBFKernel().to(a), RQKernel().to(a)
    rbf.lengthscale = rational.lengthscale = a.new_ones(1)
    rational.alpha = a.new_full((1,), 0.5)
    for ours, theirs in ((squared_exponential, rbf), (inverse_multiquadric, rational)):
        assert_close(ours(a, b, log_variance), log_variance.exp() * theirs(a, b).to_dense())


@pytest.mark.parametrize(("batch", "size"), [(2, 5), (1, 384), (1, 401)])
def test_blocked_inverse_matches_dense_inverse(draw, batch, size):
    root = draw(batch, size, size)
    covariance, noise = root @ root.mT, draw(batch, size).exp()
    expected = torch.linalg.inv(covariance + torch.diag_embed(noise))
    assert_close(inverse_(cholesky(covariance, noise)), expected)


def test_failed_member_does_not_affect_the_batch(draw):
    root, residual = draw(3, 9, 9), draw(3, 9)
    covariance, noise = root @ root.mT, root.new_tensor([[1.0], [-50.0], [1.0]])
    value = gaussian_density(covariance, noise, residual).log_density
    sound = (covariance + torch.diag_embed(noise.expand(3, 9)))[::2]
    expected = torch.distributions.MultivariateNormal(0 * residual[::2], sound)
    assert value[1].isnan()
    assert_close(value[::2], expected.log_prob(residual[::2]))
