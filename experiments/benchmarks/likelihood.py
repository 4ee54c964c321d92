"""One exact likelihood and gradient of a projected squared-exponential GP, beside GPyTorch's.

"fused" is ridge_log_density on tensors. "module" is the same through log_marginal_likelihood on an
ExactGP with a ProjectedKernel. "general" is the density that serves every kernel, as SubspaceGP
composes it. Each is checked against the peer before it is timed.
"""

import argparse
import time

import gpytorch
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

import ridgeline as rl
from ridgeline.inference.marginal_likelihood import ridge_log_density
from ridgeline.kernels.stationary import squared_exponential
from ridgeline.numerics.gaussian import gaussian_density

INPUTS, ACTIVE = 50, 2


class Model(gpytorch.models.ExactGP):
    """With a `projection` it is plain GPyTorch; without, the kernel does the projecting."""

    def __init__(self, x, y, kernel, projection=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel, self.projection = ScaleKernel(kernel), projection

    def forward(self, x):
        z = x if self.projection is None else x @ self.projection
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(z))


def contenders(count, device):
    """Functions that each return the log likelihood, then its gradient in W and the rest."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, INPUTS, generator=generator, dtype=torch.float64).to(device)
    y = x[:, 0].sin() + x[:, 1]
    kernel = rl.ProjectedKernel(RBFKernel(ard_num_dims=ACTIVE), INPUTS, ACTIVE)
    ours = Model(x, y, kernel).to(x)
    projection = torch.nn.Parameter(kernel.projection.data.clone())
    plain = Model(x, y, RBFKernel(ard_num_dims=ACTIVE), projection).to(x)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(plain.likelihood, plain)
    scales = (
        plain.kernel.base_kernel.lengthscale,
        plain.kernel.outputscale,
        plain.likelihood.noise,
    )
    logarithms = [scale.detach().log().requires_grad_() for scale in scales]

    def with_gradient(value, first, others):
        others = [parameter for parameter in others if parameter is not first]
        return value, *torch.autograd.grad(value, [first, *others])

    def peer():
        with gpytorch.settings.fast_computations(False, False, False):
            return with_gradient(count * mll(plain(x), y), projection, plain.parameters())

    def general():
        log_lengths, log_signal, log_noise = logarithms
        z = x @ (projection / log_lengths.exp())
        density = gaussian_density(squared_exponential(z, z, log_signal), log_noise.exp(), y)
        return with_gradient(density.log_density, projection, logarithms)

    def fused():
        lengths, signal, noise = (logarithm.exp() for logarithm in logarithms)
        value = ridge_log_density(x, projection / lengths, signal, noise, y)
        return with_gradient(value, projection, logarithms)

    def module():
        return with_gradient(rl.log_marginal_likelihood(ours), kernel.projection, ours.parameters())

    return {"gpytorch": peer, "fused": fused, "module": module, "general": general}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 270, 500, 1000, 2000])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for count in options.sizes:
        functions = contenders(count, options.device)
        for function in functions.values():
            torch.testing.assert_close(function()[:2], functions["gpytorch"]()[:2])
        seconds = {name: [] for name in functions}
        for _ in range(5):  # interleaved, so that a busy machine slows all alike
            for name, function in functions.items():
                for _ in range(max(3, 5000 // count)):
                    start = time.perf_counter()
                    function()[1].sum().item()
                    seconds[name].append(time.perf_counter() - start)
        ms = {name: 1e3 * torch.tensor(times).median() for name, times in seconds.items()}
        cells = (f"{name} {t:8.2f} ms ({ms['gpytorch'] / t:.1f}x)" for name, t in ms.items())
        print(f"N = {count:5}:", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
