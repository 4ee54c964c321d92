"""The modular and joint calibration models, as Pyro functions.

By default the sampler runs on `Likelihood.potential` or `Joint.potential`, which fuse these
functions over all chains; tests/calibration/test_pyro_models.py checks that they agree. Sample
sites are on the CPU, and only the likelihood runs on the surrogate's device.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor

from ridgeline.calibration.joint import JOINT_PRIORS, Joint
from ridgeline.calibration.likelihood import (
    DISCREPANCY_PRIOR,
    NOISE_PRIOR,
    OUTPUT_DISCREPANCY_LOG_STD,
    State,
    Unknowns,
)
from ridgeline.calibration.tabulated_prior import TabulatedPrior
from ridgeline.core.errors import InputError, format_items

type PyroModel = Callable[[CalibrationProblem], object]


def modular_model(problem: "CalibrationProblem") -> None:
    """The default model, in which the surrogate's hyperparameters keep their fitted values."""
    inputs = problem.sample_inputs()
    noise = problem.sample_noise()
    discrepancy = problem.sample_discrepancy()
    problem.observe(inputs, noise=noise, discrepancy=discrepancy)


def joint_model(problem: "CalibrationProblem", joint: Joint) -> None:
    """The model of `method="joint"`, which samples the hyperparameters of both processes too.

    Each hyperparameter site has one row for each latent variable, and is in standardised units.
    """
    inputs = problem.sample_inputs()
    noise = problem.sample_noise()
    ones = torch.ones(joint.latent_count, dtype=torch.float64, device="cpu")

    def sample_site(name: str, prior: TorchDistributionMixin) -> Tensor:
        value = pyro.sample(problem.get_site_name(name), prior.to_event())
        return value.to(problem.device)

    def sample_variance(name: str, scale: float) -> Tensor:
        return sample_site(name, dist.InverseGamma(JOINT_PRIORS.variance_shape * ones, scale))

    def sample_bartlett_factor(name: str, size: int) -> Tensor:
        """Sample A such that AAᵀ is Wishart(I, size + 2). NUTS fails on a Wishart site."""
        factor = ones.new_zeros(len(ones), size, size).to(problem.device)
        if size > 0:
            degrees = size + 2 - torch.arange(size, dtype=torch.float64, device="cpu")
            squares = sample_site(f"{name}_diagonal", dist.Chi2(ones[:, None] * degrees))
            factor = torch.diag_embed(squares.sqrt())
        if size > 1:
            rows, columns = torch.tril_indices(size, size, -1, device=problem.device)
            standard_normal = dist.Normal(ones.new_zeros(len(ones), len(rows)), 1.0)
            factor[:, rows, columns] = sample_site(f"{name}_lower", standard_normal)
        return factor * joint.get_wishart_scale(size) ** 0.5

    simulator_variance = sample_variance("simulator_variance", JOINT_PRIORS.simulator_scale)
    discrepancy_variance = torch.full_like(simulator_variance, JOINT_PRIORS.disabled_variance)
    if problem.has_discrepancy:
        scale = JOINT_PRIORS.discrepancy_scale
        discrepancy_variance = sample_variance("discrepancy_variance", scale)
    log_median = math.log(JOINT_PRIORS.nugget_median) * ones
    nugget = sample_site("nugget", dist.LogNormal(log_median, JOINT_PRIORS.nugget_log_std))
    names = "simulator_design", "simulator_theta", "discrepancy_design"
    factors = map(sample_bartlett_factor, names, joint.kernel_dimensions)
    hyperparameters = joint.build_hyperparameters(
        simulator_variance.log()[None],
        discrepancy_variance.log()[None],
        nugget[None],
        [factor[None] for factor in factors],
    )
    state = problem.build_state(inputs, noise, 0.0 if problem.has_discrepancy else None)
    log_likelihood = joint.compute_log_likelihood(state.to(problem.device), hyperparameters)
    pyro.factor(problem.get_site_name("measurements"), log_likelihood[0].cpu())


def make_unique_name(name: str, reserved_names: Collection[str]) -> str:
    """Append underscores to `name` until it is not among `reserved_names`."""
    while name in reserved_names:
        name += "_"
    return name


class CalibrationProblem:
    """The default priors and the likelihood, from which a Pyro model of a calibration is built.

    `calibrate` passes one to its `pyro_model`. All values are in the user's units. B is the number
    of scalar outputs, or 1 for curves and spectra.

    Attributes:
        names: The inputs that `priors` names, then each port's delay and loss if `ports` is set.
        output_std: The standard deviation `(B,)` of the response over the simulation runs.
        infers_noise: Whether `calibrate` was called without `noise`.
        has_discrepancy: Whether the model has a discrepancy.
        device: The device on which the likelihood is computed.
    """

    def __init__(
        self, unknowns: Unknowns, compute_log_likelihood: Callable[[State], Tensor]
    ) -> None:
        response = unknowns.response
        self.names = list(response.priors.names)
        self.output_std = response.block_std.cpu()
        self.infers_noise = response.data.noise is None
        self.has_discrepancy = bool(unknowns.discrepancy)
        self.device = response.unit.device
        self._compute_log_likelihood = compute_log_likelihood
        self._has_output_scales = unknowns.sizes[1] > 1
        self._priors = response.priors.to(torch.device("cpu"))

    def get_site_name(self, name: str) -> str:
        """Return `name`, with trailing underscores if an unknown input has that name."""
        return make_unique_name(name, self.names)

    def sample_inputs(self, names: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Sample unknown inputs from `priors`, each at a site with the input's name.

        A fixed input is a deterministic site. A correlated input is sampled conditionally on the
        preceding inputs of the same call.

        Args:
            names: The inputs to sample. The default is all of `self.names`.

        Returns:
            A scalar tensor for each name.

        Raises:
            InputError: If `names` is not a sequence of names from `self.names`.
        """
        names = self.names if names is None else names
        if isinstance(names, str) or not set(names) <= set(self.names):
            raise InputError(f"names must be a list from {self.names}; got {names!r}.")
        priors, values = self._priors, dict[str, Tensor]()
        indices = [self.names.index(name) for name in names]
        free_indices = [index for index in indices if not priors.is_fixed[index]]
        rows = priors.factor[free_indices]
        factor = torch.linalg.cholesky(rows @ rows.mT)
        innovations: list[Tensor] = []  # the independent standard normals behind the copula
        for name, index in zip(names, indices, strict=True):
            if priors.is_fixed[index]:
                values[name] = pyro.deterministic(name, priors.quantiles[index, 0].clone())
                continue
            row, count = factor[len(innovations)], len(innovations)
            score_mean = row[:count] @ torch.stack(innovations) if count else row.new_zeros(())
            prior = TabulatedPrior(priors, index, score_mean, row[count])
            values[name] = pyro.sample(name, prior)
            if index != free_indices[-1]:
                innovations.append((prior.compute_score(values[name]) - score_mean) / row[count])
        return values

    def sample_noise(self) -> Tensor | None:
        """Sample the noise's standard deviation `(B,)` from its default prior, at site "noise".

        Returns:
            None, without a site, if `calibrate` was given `noise`.
        """
        if not self.infers_noise:
            return None
        prior = dist.LogNormal((NOISE_PRIOR.median * self.output_std).log(), NOISE_PRIOR.log_std)
        return pyro.sample(self.get_site_name("noise"), prior.to_event(1))

    def sample_discrepancy(self) -> Tensor | None:
        """Sample the discrepancy's standard deviation `(B,)` at site "discrepancy".

        Several outputs share the site "relative_discrepancy", a multiple of `output_std`.

        Returns:
            None, without a site, if `calibrate` was given `discrepancy=False`.
        """
        if not self.has_discrepancy:
            return None
        name, (median, log_std) = self.get_site_name("discrepancy"), DISCREPANCY_PRIOR
        if len(self.output_std) == 1:
            prior = dist.LogNormal((median * self.output_std).log(), log_std)
            return pyro.sample(name, prior.to_event(1))
        prior = dist.LogNormal(self.output_std.new_tensor(math.log(median)), log_std)
        medians = pyro.sample(self.get_site_name("relative_discrepancy"), prior) * self.output_std
        if not self._has_output_scales:
            return pyro.deterministic(name, medians)
        prior = dist.LogNormal(medians.log(), OUTPUT_DISCREPANCY_LOG_STD)
        return pyro.sample(name, prior.to_event(1))

    def observe(
        self,
        inputs: Mapping[str, Tensor | float],
        *,
        noise: Tensor | float | None = None,
        discrepancy: Tensor | float | None = None,
    ) -> None:
        """Add the log likelihood of the measurements, as the factor site "measurements".

        The discrepancy function and the surrogate's error are integrated out.

        Args:
            inputs: A scalar for each of `names`.
            noise: The noise's standard deviation, `()` or `(B,)`. None unless `infers_noise`.
            discrepancy: The discrepancy's standard deviation, `()` or `(B,)`. None unless
                `has_discrepancy`.

        Raises:
            InputError: If a value is missing, has the wrong shape, or would be unused.
        """
        log_likelihood = self._compute_log_likelihood(self.build_state(inputs, noise, discrepancy))
        pyro.factor(self.get_site_name("measurements"), log_likelihood[0].cpu())

    def build_state(
        self,
        inputs: Mapping[str, Tensor | float],
        noise: Tensor | float | None,
        discrepancy: Tensor | float | None,
    ) -> State:
        """Convert the arguments of `observe` to a `State` of one row, on the CPU."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.names):
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise InputError(
                f"inputs must be a dict with the keys {format_items(self.names)}; got {given}."
            )
        theta = torch.cat([_convert_value(inputs[name], name, 1) for name in self.names])
        ones = torch.ones_like(self.output_std)

        def convert_scale(
            name: str, value: Tensor | float | None, is_required: bool, option: str
        ) -> Tensor | None:
            if value is None and is_required:
                raise InputError(f"observe needs {name}, such as problem.sample_{name}().")
            if value is not None and not is_required:
                raise InputError(f"observe cannot use {name}, because calibrate got {option}.")
            if value is None:
                return None
            scale = _convert_value(value, name, len(ones)) / self.output_std
            return scale.where(scale >= 0, torch.nan)

        noise_std = convert_scale("noise", noise, self.infers_noise, "noise")
        sigma = convert_scale("discrepancy", discrepancy, self.has_discrepancy, "discrepancy=False")
        return State(
            theta[None],
            (0 * ones if sigma is None else sigma)[None],
            (ones if noise_std is None else noise_std.square())[None],
            ones.new_zeros(1),
        )


def _convert_value(value: Tensor | float, name: str, size: int) -> Tensor:
    """Broadcast a scalar or a vector to float64 of shape `(size,)`."""
    tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    if tensor.shape not in ((), (1,), (size,)):
        raise InputError(f"{name} must have shape () or ({size},); got {tuple(tensor.shape)}.")
    return tensor.expand(size)
