"""A fitted candidate as a GPyTorch model, which is where its parameters live."""

from collections.abc import Mapping

import gpytorch
import torch
from gpytorch import kernels
from linear_operator import to_linear_operator
from torch import Tensor

from ridgeline.kernels.base_kernels import Link
from ridgeline.kernels.prior import Hyperparameters
from ridgeline.kernels.projected import MetricKernel, ProjectedKernel, log_scaled, logarithmic
from ridgeline.numerics.manifolds import orthonormalise


def parameter_values(hyper: Hyperparameters) -> dict[str, Tensor]:
    """One candidate's parameters for `SubspaceExactGP`, with A split into W and a metric."""
    values = {name: value[0] for name, value in hyper._asdict().items() if name != "bend"}
    values["projection"], values["metric"] = orthonormalise(values.pop("directions"))
    return values


class SubspaceExactGP(gpytorch.models.ExactGP):
    """The prior of `ridgeline.kernels.prior` given W, on standardised inputs and warped outputs.

    Called as a GPyTorch model it gives the same mean as `Posterior`, but a variance that takes W
    as known. Its parameters are frozen.
    """

    def __init__(
        self, x: Tensor, targets: Tensor, values: Mapping[str, Tensor], link: Link
    ) -> None:
        inputs, dim = values["projection"].shape
        with x.device:
            likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=logarithmic())
            super().__init__(x, targets, likelihood)
            self.rest = log_scaled(
                kernels.RQKernel(ard_num_dims=inputs, lengthscale_constraint=logarithmic())
            )
            self.linear = log_scaled(
                kernels.LinearKernel(ard_num_dims=inputs, variance_constraint=logarithmic())
            )
            self.ridge = None
            if dim:
                metric = MetricKernel(link.module(values["link"]), values["metric"].clone())
                projected = ProjectedKernel(metric, inputs, dim, projection=values["projection"])
                self.ridge = log_scaled(projected)
        self.log_column_variance = torch.nn.Parameter(values["log_column_variance"].clone())
        self.to(x).requires_grad_(False).eval()
        self._link = link
        self.rest.base_kernel.alpha = x.new_full((1,), 0.5)
        self.rest.base_kernel.raw_lengthscale.copy_(-0.5 * values["log_relevance"])
        for name, parameter in self._get_log_parameters().items():
            parameter.copy_(values[name])
        least = self.hyperparameters().least_noise_variance
        likelihood.noise_covar.raw_noise_constraint.lower_bound = least[0]

    def _get_log_parameters(self) -> dict[str, Tensor]:
        parameters = {
            "log_row_variance": self.linear.base_kernel.raw_variance[0],
            "log_rest_variance": self.rest.raw_outputscale,
            "log_linear_variance": self.linear.raw_outputscale,
            "log_noise_variance": self.likelihood.noise_covar.raw_noise[0],
        }
        return parameters | (
            {"log_link_variance": self.ridge.raw_outputscale} if self.ridge else {}
        )

    def values(self) -> dict[str, Tensor]:
        """The parameters that rebuild this member exactly."""
        x = self.train_inputs[0]
        values = {
            "projection": x.new_zeros(x.shape[1], 0),
            "metric": x.new_zeros(0, 0),
            "link": self._link.initial(x),
            "log_link_variance": x.new_zeros(()),
            "log_column_variance": self.log_column_variance,
            "log_relevance": -2 * self.rest.base_kernel.raw_lengthscale[0],
        }
        if self.ridge:
            projected = self.ridge.base_kernel
            values["projection"] = projected.projection.data
            values["metric"] = projected.base_kernel.metric
            values["link"] = self._link.parameters_of(projected.base_kernel.base_kernel, x)
        return values | self._get_log_parameters()

    def hyperparameters(self) -> Hyperparameters:
        """The parameters as a batch of one. The targets are already warped, so `bend` is zero."""
        values = self.values()
        values["directions"] = values.pop("projection") @ values.pop("metric")
        values["bend"] = self.train_targets.new_zeros(())
        return Hyperparameters(**{name: value[None] for name, value in values.items()})

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        terms = [term for term in (self.rest, self.linear, self.ridge) if term]
        # A dense matrix would be factorised at once, and without the noise it may be singular.
        covariance = to_linear_operator(sum(term(x).to_dense() for term in terms) + 1)
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), covariance)
