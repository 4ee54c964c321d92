"""The chapter's fully joint model (E19 to E32), in which the simulator's process is sampled too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.calibration.likelihood import Likelihood, State
from ridgeline.calibration.members import PosteriorMembers, RandomFourierField
from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import InputError
from ridgeline.inference.model_selection import Scaling
from ridgeline.kernels.stationary import squared_exponential


@dataclass(frozen=True)
class JointLimits:
    """The largest joint model, which needs a Cholesky factor for each latent at each step.

    Attributes:
        max_points: Runs and observations together.
        max_inputs: Design and unknown inputs together.
        max_outputs: Sampled latent variables.
        curve_latent_count: The leading latents of a curve that are sampled.
    """

    max_points: int = 400
    max_inputs: int = 12
    max_outputs: int = 8
    curve_latent_count: int = 3


JOINT_LIMITS = JointLimits()


@dataclass(frozen=True)
class JointPriors:
    """The priors of the joint model's hyperparameters, for standardised inputs and latents.

    Attributes:
        variance_shape: The shape of the inverse-gamma priors on both signal variances.
        simulator_scale: The inverse-gamma scale, and so the mean, of the simulator's variance.
        discrepancy_scale: The same of the discrepancy's variance.
        disabled_variance: The discrepancy's variance under `discrepancy=False`; its log is finite.
        nugget_median: The median of the log-normal prior on the runs' noise variance.
        nugget_log_std: The standard deviation of that variance's log.
        mean_precision: The prior mean of a kernel matrix's diagonal, times the input count.
    """

    variance_shape: float = 2.0
    simulator_scale: float = 2.0
    discrepancy_scale: float = 0.005
    disabled_variance: float = 1e-100
    nugget_median: float = 1e-6
    nugget_log_std: float = 2.0
    mean_precision: float = 0.2


JOINT_PRIORS = JointPriors()


class Hyperparameters(NamedTuple):
    """The hyperparameters of the simulator's and the discrepancy's processes.

    Attributes:
        simulator: log σ₁², of the batch shape.
        discrepancy: log σ₂², of the batch shape.
        nugget: The runs' noise variance, of the batch shape.
        simulator_shape: The factor A `(…, D, D)` of the simulator's kernel matrix V₁ = AAᵀ.
        discrepancy_shape: The factor `(…, design, design)` of the discrepancy's V₂.
    """

    simulator: Tensor
    discrepancy: Tensor
    nugget: Tensor
    simulator_shape: Tensor
    discrepancy_shape: Tensor


class Points(NamedTuple):
    """Standardised inputs of the joint process.

    Attributes:
        inputs: The design inputs and then θ, `(…, n, D)`.
        design: The number of design inputs.
        real: Whether each point `(n,)` includes the discrepancy: true of observations, and not of
            runs.
    """

    inputs: Tensor
    design: int
    real: Tensor


def compute_covariance(hyper: Hyperparameters, a: Points, b: Points) -> Tensor:
    """Compute E21 and E24 without the noise, `(…, n, m)`, between n and m points."""

    def kernel(columns: int | None, shape: Tensor, log_variance: Tensor) -> Tensor:
        left, right = (2**0.5 * each.inputs[..., :columns] @ shape for each in (a, b))
        return squared_exponential(left, right, log_variance)

    term = kernel(a.design, hyper.discrepancy_shape, hyper.discrepancy)
    return kernel(None, hyper.simulator_shape, hyper.simulator) + term * (a.real[:, None] * b.real)


def build_regressors(points: Points, trend: bool) -> Tensor:
    """Build the linear means' basis `(…, n, p)` of E23. Without `trend`, η has mean zero."""
    term = pad(points.inputs, (1, 0), value=1.0)
    return torch.cat([term, term[..., : (1 + points.design) * trend] * points.real[:, None]], -1)


class MarginalizedRegression:
    """A Gaussian model whose regression coefficients are integrated out under a flat prior.

    Args:
        matrix: The covariance `(…, n, n)`.
        basis: The regressors `(…, n, p)`.
        data: The values `(…, n)`.
    """

    def __init__(self, matrix: Tensor, basis: Tensor, data: Tensor) -> None:
        self._factor, failed = torch.linalg.cholesky_ex(matrix)
        self._basis = self._whiten(basis.expand(*matrix.shape[:-1], -1))
        gram = self._basis.mT @ self._basis
        # The jitter covers too few observations to identify the trend's coefficients.
        self._gram, gram_failed = torch.linalg.cholesky_ex(
            gram + 1e-10 * torch.eye(gram.shape[-1], **get_tensor_options(gram))
        )
        whitened, self._failed = (
            self._whiten(data.expand(matrix.shape[:-1])[..., None]),
            (failed + gram_failed) > 0,
        )
        self._coefficients = torch.cholesky_solve(self._basis.mT @ whitened, self._gram)
        self._residual = whitened - self._basis @ self._coefficients

    def _whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor, columns, upper=False)

    def log_density(self) -> Tensor:
        """Return E27 without the priors and the powers of 2π, or -inf if a Cholesky failed."""
        half_log_determinant = sum(
            each.diagonal(0, -2, -1).log().sum(-1) for each in (self._factor, self._gram)
        )
        value = -half_log_determinant - self._residual.square().sum((-2, -1)) / 2
        return value.masked_fill(self._failed, -math.inf)

    def compute_predictive_moments(
        self, cross: Tensor, basis: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute E31 and the diagonal of E32 at m new points.

        Args:
            cross: Their covariance `(…, n, m)` with the data.
            basis: Their regressors `(…, m, p)`.
            variance: Their prior variance `(…, m)`.

        Returns:
            The mean and the variance, each `(…, m)`.
        """
        whitened_cross = self._whiten(cross)
        mean = basis @ self._coefficients + whitened_cross.mT @ self._residual
        left = torch.linalg.solve_triangular(
            self._gram, basis.mT - self._basis.mT @ whitened_cross, upper=False
        )
        return mean[..., 0], variance - whitened_cross.square().sum(-2) + left.square().sum(-2)


def decode_bartlett_factor(scores: Tensor, size: int, scale: float) -> tuple[Tensor, Tensor]:
    """Map unconstrained coordinates to a Bartlett factor.

    Args:
        scores: The coordinates `(…, size·(size + 1)/2)`, the diagonal's first.
        size: The order of the matrix.
        scale: The Wishart's scale.

    Returns:
        A `(…, size, size)`, and the potential `(…)` under which AAᵀ is Wishart(scale·I, size + 2).
    """
    rows, columns = torch.tril_indices(size, size, -1, device=scores.device)
    degrees_of_freedom = size + 2 - torch.arange(size, **get_tensor_options(scores))
    log_diagonal, lower_entries = (
        degrees_of_freedom.log() / 2 + scores[..., :size] / (2 * degrees_of_freedom).sqrt(),
        scores[..., size:],
    )
    factor = torch.diag_embed(log_diagonal.exp())
    factor[..., rows, columns] = lower_entries
    chi_squared = (2 * log_diagonal).exp() / 2 - degrees_of_freedom * log_diagonal
    potential = chi_squared.sum(-1) + lower_entries.square().sum(-1) / 2
    return factor * scale**0.5, potential


class Joint:
    """The fused joint model of each scalar output, or of a curve's leading latents.

    It uses the modular likelihood's Stage I. A position is that of `Unknowns`, with `shared`
    coordinates, followed by `size` coordinates for the hyperparameters of the L latents.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, response = likelihood, likelihood.response
        model, x = response.model, response.data.x
        self._leading_count = min(
            JOINT_LIMITS.curve_latent_count, int((response.free[0] < response.latent_count).sum())
        )
        latent_indices = response.free[:, : self._leading_count].flatten()
        runs, values = model.get_run_latents()
        kept = values[latent_indices].isfinite().all(0)
        runs, values = (
            runs[kept][:, response.design + response.priors.places],
            values[latent_indices][:, kept],
        )
        validate_joint_size(len(runs) + len(x), runs.shape[1], len(latent_indices))
        scaling = Scaling.of(runs)
        self._centre, self._input_std = runs[0].clone(), torch.ones_like(runs[0])
        self._centre[scaling.kept], self._input_std[scaling.kept] = scaling.centre, scaling.spread
        self._runs, self.latent_indices = (runs - self._centre) / self._input_std, latent_indices
        self._scale = values.std(1, keepdim=True).clamp_min(1e-150)
        estimates, variances = self._estimate_leading_latents()
        self._data = torch.cat([values, estimates], 1) / self._scale
        self._variances = (variances / self._scale**2).clamp_max(1e8)
        self.kernel_dimensions = [
            len(response.design),
            len(response.priors.places),
            len(response.design),
        ]
        self._hyperparameter_sizes = [
            1,
            1,
            1,
            *(size * (size + 1) // 2 for size in self.kernel_dimensions),
        ]
        self.latent_count = len(latent_indices)
        self.shared, self.size = (
            sum(likelihood.unknowns.sizes),
            len(latent_indices) * sum(self._hyperparameter_sizes),
        )

    def _estimate_leading_latents(self) -> tuple[Tensor, Tensor]:
        """The observations' leading latents (L, n), and their variances over the noise's.

        The other latents are integrated out under the default's prior.
        """
        likelihood, count = self.likelihood, self._leading_count
        response, stage, noise = likelihood.response, likelihood.stage, likelihood.reference.noise
        offsets = response.scale_free_latents(
            likelihood.mean(likelihood.reference.theta[None])[0] - stage.z
        )
        prior = (
            likelihood.error.variance(response.data.x).mT + (0.1 * response.amplitude[:, None]) ** 2
        )
        leading, others = stage.jacobian[..., :count], stage.jacobian[..., count:]
        matrix = (others * prior[..., None, count:]) @ others.mT / noise.view(-1, 1, 1, 1)
        weighted = torch.linalg.solve(
            matrix + torch.eye(matrix.shape[2], **get_tensor_options(matrix)), leading
        ).mT
        uncertainty = torch.linalg.inv(
            weighted @ leading + 1e-12 * torch.eye(count, **get_tensor_options(matrix))
        )
        steps = (
            uncertainty @ weighted @ (stage.values[..., None] - others @ offsets[..., count:, None])
        )
        unit = response.unit[:, None, :count]
        estimates = (response.scale_free_latents(stage.z)[..., :count] + steps[..., 0]) * unit
        return estimates.mT.flatten(0, 1), (uncertainty.diagonal(0, 2, 3) * unit**2).mT.flatten(
            0, 1
        )

    def get_wishart_scale(self, size: int) -> float:
        """Return s in the prior Wishart(s·I, `size` + 2) of a kernel matrix."""
        return JOINT_PRIORS.mean_precision / (size + 2) / self._runs.shape[1]

    def build_hyperparameters(
        self,
        log_simulator_variance: Tensor,
        log_discrepancy_variance: Tensor,
        nugget: Tensor,
        factors: Sequence[Tensor],
    ) -> Hyperparameters:
        """Assemble the hyperparameters of L latents.

        Args:
            log_simulator_variance: log σ₁², `(C, L)`.
            log_discrepancy_variance: log σ₂², `(C, L)`.
            nugget: The runs' noise variance `(C, L)`, to which a jitter is added.
            factors: Lower factors `(C, L, d, d)`, for each d of `kernel_dimensions`: the
                simulator's matrices over x and over θ, and the discrepancy's over x.
        """
        (design_factor, theta_factor, discrepancy_factor) = factors
        design_count, theta_count, _ = self.kernel_dimensions
        return Hyperparameters(
            log_simulator_variance,
            log_discrepancy_variance,
            nugget + 1e-10 * log_simulator_variance.exp(),
            pad(design_factor, (0, theta_count) * 2) + pad(theta_factor, (design_count, 0) * 2),
            discrepancy_factor,
        )

    def _decode_hyperparameters(self, positions: Tensor) -> tuple[Hyperparameters, Tensor]:
        """Return the hyperparameters at `positions`, and their prior's potential `(C,)`."""
        priors, shape = JOINT_PRIORS, JOINT_PRIORS.variance_shape
        scores = positions[:, self.shared :].unflatten(1, (self.latent_count, -1))
        simulator, discrepancy, nugget, *matrices = scores.split(self._hyperparameter_sizes, 2)
        factors, potentials = zip(
            *(
                decode_bartlett_factor(each, size, self.get_wishart_scale(size))
                for each, size in zip(matrices, self.kernel_dimensions, strict=True)
            ),
            strict=True,
        )
        log_variances = torch.cat([simulator, discrepancy], 2)
        inverse_gamma = shape * (log_variances + (-log_variances).exp())
        has_discrepancy = self.likelihood.unknowns.discrepancy
        mode = priors.discrepancy_scale / shape if has_discrepancy else priors.disabled_variance
        hyper = self.build_hyperparameters(
            simulator[..., 0] + math.log(priors.simulator_scale / shape),
            discrepancy[..., 0] + math.log(mode),
            priors.nugget_median * (priors.nugget_log_std * nugget[..., 0]).exp(),
            factors,
        )
        return hyper, (sum(potentials) + inverse_gamma.sum(2) + nugget[..., 0] ** 2 / 2).sum(1)

    def _build_points(self, x: Tensor, theta: Tensor, real: bool) -> Points:
        inputs = torch.cat([x.expand(len(theta), -1, -1), theta[:, None].expand(-1, len(x), -1)], 2)
        inputs = ((inputs - self._centre) / self._input_std)[:, None]
        return Points(inputs, x.shape[1], x.new_full((len(x),), real))

    def _condition(
        self, state: State, hyper: Hyperparameters
    ) -> tuple[MarginalizedRegression, Points]:
        """Condition on the runs and the observations, and return those points too."""
        observed = self._build_points(self.likelihood.response.data.x, state.theta, True)
        inputs = torch.cat([self._runs.expand(len(state.theta), 1, -1, -1), observed.inputs], 2)
        points = Points(inputs, observed.design, pad(observed.real, (len(self._runs), 0)))
        noise = state.noise.repeat_interleave(self._leading_count, 1)[..., None] * self._variances
        diagonal = pad(noise, (len(self._runs), 0)) + hyper.nugget[..., None]
        matrix = compute_covariance(hyper, points, points) + torch.diag_embed(diagonal)
        return MarginalizedRegression(matrix, self._build_regressors(points), self._data), points

    def compute_log_likelihood(self, state: State, hyper: Hyperparameters) -> Tensor:
        """Compute the log likelihood `(C,)` of the runs and observations, up to a constant."""
        response, stage = self.likelihood.response, self.likelihood.stage
        log_likelihood = self._condition(state, hyper)[0].log_density().sum(1)
        if not response.has_curves:
            return log_likelihood
        # The residual of Stage I depends only on the noise.
        count = response.weights.count_nonzero() - stage.jacobian.any(3).sum()
        return (
            log_likelihood
            - (stage.residual_sum_squares / state.noise + count * state.noise.log())[:, 0] / 2
        )

    def _build_regressors(self, points: Points) -> Tensor:
        return build_regressors(points, self.likelihood.unknowns.discrepancy == "regression")

    def potential(self, positions: Tensor) -> Tensor:
        """Compute the negative log posterior `(C,)` at `positions` `(C, d)`, up to a constant."""
        state = self.likelihood.unknowns.decode_positions(positions[:, : self.shared])
        hyper, prior = self._decode_hyperparameters(positions)
        return prior + state.prior - self.compute_log_likelihood(state, hyper)

    def compute_discrepancy_std(self, positions: Tensor) -> Tensor:
        """Return σ₂ `(C, B)` of each block's first latent."""
        return (
            self._decode_hyperparameters(positions)[0].discrepancy[:, :: self._leading_count] / 2
        ).exp()

    def compute_predictive_moments(
        self, positions: Tensor, x: Tensor, real: bool
    ) -> tuple[Tensor, Tensor]:
        """Predict the sampled latents.

        Args:
            positions: The posterior draws `(C, d)`.
            x: The design inputs `(m, ·)`.
            real: Whether to include the discrepancy.

        Returns:
            The mean and the standard deviation, each `(C, L, m)`.
        """
        state = self.likelihood.unknowns.decode_positions(positions[:, : self.shared])
        hyper, _ = self._decode_hyperparameters(positions)
        marginal, points = self._condition(state, hyper)
        new = self._build_points(x, state.theta, real)
        prior_variance = hyper.simulator.exp() + real * hyper.discrepancy.exp()
        mean, variance = marginal.compute_predictive_moments(
            compute_covariance(hyper, points, new),
            self._build_regressors(new),
            prior_variance[..., None],
        )
        return mean * self._scale, variance.clamp_min(1e-300).sqrt() * self._scale

    def build_members(
        self, positions: Tensor, generator: torch.Generator | None
    ) -> PosteriorMembers:
        """Return a function sample at each position, or without `generator` its mean."""
        return _JointMembers(self, positions, generator)


class _JointMembers(PosteriorMembers):
    """The modular model's members, with the jointly sampled latents replaced."""

    def __init__(self, joint: Joint, positions: Tensor, generator: torch.Generator | None) -> None:
        super().__init__(joint.likelihood, positions[:, : joint.shared], generator)
        self._joint, self._positions = joint, positions
        x = joint.likelihood.error.standardize(joint.likelihood.response.data.x)
        shape = len(positions), len(joint.latent_indices)
        self._field = None if generator is None else RandomFourierField(x, generator, *shape)

    def __call__(self, x: Tensor, real: bool) -> Tensor:
        joint = self._joint
        parts = [
            joint.compute_predictive_moments(part, x, real) for part in self._positions.split(8)
        ]
        values, uncertainty = map(torch.cat, zip(*parts, strict=True))
        if self._field is not None:
            values = values + uncertainty * self._field(joint.likelihood.error.standardize(x))
        return super().__call__(x, real).index_copy(2, joint.latent_indices, values.mT)


def validate_joint_size(points: int, inputs: int, outputs: int) -> None:
    """Raise `InputError` if a count exceeds `JOINT_LIMITS`."""
    if (
        points > JOINT_LIMITS.max_points
        or inputs > JOINT_LIMITS.max_inputs
        or outputs > JOINT_LIMITS.max_outputs
    ):
        raise InputError(
            f"method='joint' takes {JOINT_LIMITS.max_points} runs and observations, "
            f"{JOINT_LIMITS.max_inputs} inputs and {JOINT_LIMITS.max_outputs} outputs; got "
            f"{points}, {inputs} and {outputs}. Use method='modular'."
        )
