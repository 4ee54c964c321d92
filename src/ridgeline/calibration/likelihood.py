"""The posterior of θ, the discrepancy's size and the noise, with the surrogate held fixed.

The Stage I values are Gaussian, with covariance λI + E + σ²D: the noise, the surrogate's error and
the discrepancy. One basis makes that diagonal for every σ at the likeliest λ, and nearly so at
others. So after one factorisation, a density costs the surrogate's mean and one matrix product.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.calibration.processes import Discrepancy, Process, SurrogateError, Trend
from ridgeline.calibration.response import ObservationModel
from ridgeline.calibration.stage_one import ObservationLinearization
from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.randomness import create_generator, sample_standard_normal


class LogNormalPrior(NamedTuple):
    """A median, relative to the response's standard deviation over the runs, and a log's std."""

    median: float
    log_std: float


DISCREPANCY_PRIOR = LogNormalPrior(median=0.05, log_std=1.0)
NOISE_PRIOR = LogNormalPrior(median=0.02, log_std=1.5)
OUTPUT_DISCREPANCY_LOG_STD = 0.5  # of each output's discrepancy about the shared scale


@dataclass(frozen=True)
class LikelihoodConfig:
    """Size thresholds of the modular likelihood.

    Attributes:
        max_value_count: More Stage I values of a curve are projected onto this many combinations.
        min_observations_for_output_scales: With fewer observations, all outputs share one relative
            discrepancy.
    """

    max_value_count: int = 600
    min_observations_for_output_scales: int = 5


LIKELIHOOD = LikelihoodConfig()


@dataclass(frozen=True)
class Reference:
    """The point near the posterior's mode at which the likelihood is built.

    Attributes:
        theta: The unknown inputs `(q,)`.
        draws: A few draws `(·, q)` near `theta`, over which the surrogate's error is averaged.
        z: The observations' extended latents `(n, Z)`.
        noise: The noise variance `(B,)`, in the units of `State.noise`.
        length: The discrepancy's lengthscale, a scalar.
    """

    theta: Tensor
    draws: Tensor
    z: Tensor
    noise: Tensor
    length: Tensor


class State(NamedTuple):
    """The unknowns of C chains.

    Attributes:
        theta: The unknown inputs and port parameters `(C, q)`, in the user's units.
        discrepancy: σ `(C, B)`, relative to the response's standard deviation over the runs.
        noise: λ `(C, B)`, the noise variance relative to the response's, or 1 if it was given.
        prior: The prior's potential `(C,)`.
    """

    theta: Tensor
    discrepancy: Tensor
    noise: Tensor
    prior: Tensor

    def to(self, device: torch.device) -> "State":
        """Return a copy on `device`."""
        return State(*(value.to(device) for value in self))


@dataclass(frozen=True)
class Unknowns:
    """The default priors, fused for the sampler.

    A position has θ's coordinates, then standard normal scores of the discrepancy and of the noise.
    """

    response: ObservationModel
    discrepancy: bool | str

    @property
    def sizes(self) -> list[int]:
        """The number of coordinates of θ, of the discrepancy and of the noise."""
        data, blocks = self.response.data, len(self.response.free)
        output_scale_count = (
            blocks
            if blocks > 1 and len(data.x) >= LIKELIHOOD.min_observations_for_output_scales
            else 0
        )
        scales = (1 + output_scale_count) * bool(self.discrepancy)
        return [len(self.response.priors.names), scales, blocks * (data.noise is None)]

    def decode_positions(self, positions: Tensor) -> State:
        """Convert `positions` `(C, d)` to the unknowns and their prior's potential."""
        theta, scales, noise = positions.split(self.sizes, 1)
        ones = positions.new_ones(len(positions), len(self.response.free))
        term = OUTPUT_DISCREPANCY_LOG_STD * scales[:, 1:] if scales.shape[1] > 1 else 0
        median, log_std = DISCREPANCY_PRIOR
        sigma = median * (log_std * scales[:, :1] + term).exp() if self.discrepancy else 0
        variance = (
            NOISE_PRIOR.median**2 * (2 * NOISE_PRIOR.log_std * noise).exp() if noise.shape[1] else 1
        )
        scores, prior = self.response.priors.scores(theta)
        prior = prior + positions[:, theta.shape[1] :].square().sum(1) / 2
        return State(self.response.priors(scores), sigma * ones, variance * ones, prior)


def _compute_informative_basis(
    response: ObservationModel, jacobian: Tensor, reference: Reference, factor: Tensor
) -> Tensor:
    """Compute orthonormal combinations `(n, R, N)` of values sensitive to θ and the discrepancy.

    All fixed combinations give a valid posterior; these lose little, and keep the matrices small.
    """
    x, priors = response.data.x, response.priors
    scores = sample_standard_normal(create_generator(0), x, 32, len(priors.names))
    perturbed = reference.theta + 0.05 * (priors(scores) - priors(0 * scores))
    thetas = torch.cat([reference.theta[None], perturbed, priors(scores[:16])])
    means = torch.cat(
        [response.scale_free_latents(response.mean(x, part))[:, 0] for part in thetas.split(8)]
    )
    theta_directions = jacobian @ (means[1:] - means[0]).permute(1, 2, 0)
    shapes, sizes, _ = torch.linalg.svd(factor)
    importance = sizes[:, None] * response.amplitude[0] * jacobian.norm(dim=(0, 1))
    best = (
        importance.flatten()
        .topk(min(importance.numel(), LIKELIHOOD.max_value_count - theta_directions.shape[2]))
        .indices
    )
    discrepancy_directions = (
        jacobian[..., best % jacobian.shape[2]] * shapes[:, None, best // jacobian.shape[2]]
    )
    columns = torch.cat([theta_directions, discrepancy_directions], 2)
    return torch.linalg.qr(columns.flatten(0, 1)).Q.unflatten(0, jacobian.shape[:2])


class Likelihood:
    """The modular likelihood, diagonalised at `reference`.

    Args:
        unknowns: The priors and the observation model.
        reference: The point of linearisation.
        stage: Stage I at `reference.z`. If it has `directions`, the response is decoded at each θ.
        error: The surrogate's error process.
        projection: Combinations `(n, R, N)` of the Stage I values, to reuse from another
            likelihood.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        reference: Reference,
        stage: ObservationLinearization,
        error: SurrogateError,
        projection: Tensor | None = None,
    ) -> None:
        self.unknowns, self.reference, self.stage = unknowns, reference, stage
        response = self.response = unknowns.response
        self.error, self.discrepancy = error, Discrepancy(response, float(reference.length))
        self.trend = Trend(response) if unknowns.discrepancy == "regression" else None
        _, count, rank, free = stage.jacobian.shape
        self._left = response.weights.count_nonzero((1, 2)) - count * rank
        if free == 1 or count * rank <= LIKELIHOOD.max_value_count:
            projection = torch.eye(count * rank, **get_tensor_options(stage.z))
        else:
            self._left = self._left + (~stage.jacobian.any(3)).sum((1, 2))
            if projection is None:
                projection = _compute_informative_basis(
                    response, stage.jacobian[0], reference, self.discrepancy.factor[0, 0]
                )
        self.projection = projection = projection.view(1, count, rank, -1)
        projected_jacobian = (projection.mT @ stage.jacobian).permute(0, 3, 2, 1)  # (B, K, N, n)

        def covariance(process: Process, scale: Tensor) -> Tensor:
            factors, total = (
                process.factor.expand(-1, free, -1, -1),
                projected_jacobian.new_zeros(()),
            )
            for part in (slice(k, k + 16) for k in range(0, free, 16)):
                features = (
                    projected_jacobian[:, part] @ factors[:, part] * scale[:, part, None, None]
                )
                features = features.transpose(1, 2).flatten(2)
                total = total + features @ features.mT
            return total

        fixed = covariance(error, torch.ones_like(response.amplitude))
        fixed = fixed if self.trend is None else fixed + covariance(self.trend, response.amplitude)
        scaled = covariance(self.discrepancy, response.amplitude * bool(unknowns.discrepancy))
        self.basis = self._diagonalize(fixed, scaled)
        projected_jacobian = projected_jacobian[:, :0].clone()  # frees memory for `map`
        self._value_map = projection.flatten(1, 2) @ self.basis
        rows = self._value_map.unflatten(1, (count, rank))
        self.map = (stage.jacobian.mT @ rows).flatten(1, 2).mT  # (B, N, n·K)

        self._x, self._replicates = response.data.x[:1], torch.zeros_like(stage.z[:, 0]).long()
        if response.design:
            self._x, self._replicates = response.data.x.unique(dim=0, return_inverse=True)
        self._offset = stage.z - self.mean(reference.theta[None])[0]
        self._theta_latent_count = int(
            (response.free[0] < response.latent_count + 2 * response.port_count).sum()
        )
        theta_map = self.map.unflatten(2, (count, free))[..., : self._theta_latent_count]
        self._mean_map = theta_map.flatten(2).mT.contiguous()
        self._reference_residuals = (
            self.map @ response.scale_free_latents(self._offset).flatten(1)[..., None]
        ).mT
        if stage.directions is None:
            self._reference_residuals += stage.values.flatten(1)[:, None] @ self._value_map
            del self._value_map

    def _diagonalize(self, fixed: Tensor, scaled: Tensor) -> Tensor:
        noise = self.reference.noise[:, None]
        values, vectors = torch.linalg.eigh(fixed)
        values = values.clamp_min(0) + noise
        whitening = vectors / values.sqrt()[:, None]
        # In the discrepancy's null space, the surrogate's error determines the basis.
        basis = whitening @ torch.linalg.eigh(whitening.mT @ (scaled + 1e-9 * fixed) @ whitening)[1]
        self._noise_diagonal = basis.square().sum(1)
        self._fixed_diagonal = (1 - noise * self._noise_diagonal).clamp_min(0)
        self._by_discrepancy = (basis * (scaled @ basis)).sum(1).clamp_min(0)
        self._constant = values.log().sum()
        return basis

    def mean(self, theta: Tensor) -> Tensor:
        """Return the observations' latents `(C, n, Z)` at `theta` `(C, q)`, without discrepancy."""
        return self.response.mean(self._x, theta)[:, self._replicates]

    def residuals(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the residuals at `theta` `(C, q)`.

        Returns:
            The residuals `(C, B, N)` in the diagonal basis, and the sum of squares outside Stage
            I's subspace, broadcastable to `(C, B)`.
        """
        response, stage, mean = self.response, self.stage, self.mean(theta)
        if stage.directions is None:
            steps = response.scale_free_latents(mean + self._offset - stage.z)[
                ..., : self._theta_latent_count
            ]
            shift, residual_sum_squares = (
                -steps.flatten(2).transpose(0, 1) @ self._mean_map,
                stage.residual_sum_squares,
            )
        else:
            weighted_residuals = response.compute_residuals(mean + self._offset)
            values = weighted_residuals.permute(1, 2, 0, 3) @ stage.directions
            residual_sum_squares = (
                weighted_residuals.square().sum((2, 3)) - values.square().sum((1, 3)).mT
            )
            shift = values.transpose(1, 2).flatten(2) @ self._value_map
        return (self._reference_residuals + shift).transpose(0, 1), residual_sum_squares

    def compute_excess_noise_ratio(self) -> float:
        """Return the RMS residual that no latent explains over the given noise, or else 1."""
        if self.response.data.noise is None or self._left.sum() < 10:
            return 1.0
        return float(self.stage.residual_sum_squares.sum() / self._left.sum()) ** 0.5

    def compute_variances(self, state: State) -> Tensor:
        """Return the variances `(C, B, N)` of the residuals in the diagonal basis."""
        noise_variances = torch.addcmul(
            self._fixed_diagonal, state.noise[..., None], self._noise_diagonal
        )
        return torch.addcmul(
            noise_variances, state.discrepancy[..., None] ** 2, self._by_discrepancy
        )

    def potential(self, positions: Tensor) -> Tensor:
        """Compute the negative log posterior `(C,)` at `positions` `(C, d)`, up to a constant."""
        state = self.unknowns.decode_positions(positions)
        return state.prior - self.compute_log_likelihood(state)

    def compute_log_likelihood(self, state: State) -> Tensor:
        """Compute the log likelihood `(C,)`, up to a constant that depends only on the data."""
        (residuals, residual_sum_squares), variances = (
            self.residuals(state.theta),
            self.compute_variances(state),
        )
        inside = (residuals.square() / variances + variances.log()).sum((1, 2))
        outside = (residual_sum_squares / state.noise + self._left * state.noise.log()).sum(1)
        return (inside + outside + self._constant) / -2

    def get_processes(self, state: State) -> list[tuple[Process, Tensor]]:
        """Return each process with its scale `(C, B, K)`; the surrogate's error is first."""
        amplitude = self.response.amplitude.expand(len(state.theta), -1, -1)
        processes: list[tuple[Process, Tensor]] = [(self.error, torch.ones_like(amplitude))]
        if self.unknowns.discrepancy:
            processes.append((self.discrepancy, amplitude * state.discrepancy[..., None]))
        return processes if self.trend is None else [*processes, (self.trend, amplitude)]

    def condition_processes(
        self, state: State, generator: torch.Generator | None = None
    ) -> list[Tensor]:
        """Condition each process on the observations, at the reference's noise.

        Args:
            state: C draws of the unknowns.
            generator: The source of draws by Matheron's rule, in antithetic pairs (k, k + C/2).
                None gives the posterior means.

        Returns:
            Each process's values at the observations, as coefficients `(C, B, K, n)` of its
            Cholesky factor.
        """
        state = state._replace(noise=self.reference.noise.expand_as(state.noise))
        parts = [self.residuals(theta)[0] for theta in state.theta.split(32)]
        residuals, processes = torch.cat(parts).permute(1, 2, 0), self.get_processes(state)
        count, shape = len(state.theta), (*self.response.free.shape, len(self.stage.z))

        def draw(*shape: int) -> Tensor:
            if generator is None:
                return residuals.new_zeros(*shape, count)
            half = sample_standard_normal(generator, residuals, *shape, count // 2)
            return torch.cat([half, -half], -1)

        prior_draws, scales = [], [scale.permute(1, 2, 0)[:, :, None] for _, scale in processes]
        residuals = (
            residuals - self.basis.mT @ draw(*residuals.shape[:2]) * state.noise.mT[:, None].sqrt()
        )
        for (process, _), scale in zip(processes, scales, strict=True):
            prior_draws.append(draw(*shape))
            values = process.factor @ prior_draws[-1] * scale
            residuals = residuals - self.map @ values.transpose(1, 2).flatten(1, 2)
        weighted_residuals = self.map.mT @ (
            residuals / self.compute_variances(state).permute(1, 2, 0)
        )
        weighted_residuals = weighted_residuals.unflatten(1, (shape[2], shape[1])).transpose(1, 2)
        return [
            ((drawn + process.factor.mT @ weighted_residuals * scale) * scale).movedim(-1, 0)
            for (process, _), scale, drawn in zip(processes, scales, prior_draws, strict=True)
        ]

    def compute_fitted_latents(self, position: Tensor) -> Tensor:
        """Return the posterior mean `(n, Z)` of the observations' latents at `position` `(d,)`."""
        state = self.unknowns.decode_positions(position[None])
        pairs = zip(self.get_processes(state), self.condition_processes(state), strict=True)
        terms = [(process.factor @ values[0, ..., None])[..., 0] for (process, _), values in pairs]
        steps = torch.stack(terms).sum(0)
        return self.response.add_scaled_steps(self.mean(state.theta)[0], steps.mT)


def compute_noise_scores(variance: Tensor) -> Tensor:
    """Convert the noise's λ to standard normal scores of its default prior."""
    return (variance.log() / 2 - math.log(NOISE_PRIOR.median)) / NOISE_PRIOR.log_std
