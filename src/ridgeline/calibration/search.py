"""Finding the posterior's modes, and building the likelihood there."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.analysis.design import sobol_scores
from ridgeline.calibration.likelihood import Likelihood, Reference, Unknowns, compute_noise_scores
from ridgeline.calibration.processes import SurrogateError
from ridgeline.calibration.response import ObservationModel
from ridgeline.calibration.stage_one import ObservationLinearization, linearize_observations
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.inference.modes import (
    StudentTMixtureProposal,
    evaluate_in_batches,
    find_local_minima,
    find_modes,
)


@dataclass(frozen=True)
class SearchConfig:
    """Settings of the search for the likelihood's reference point.

    Attributes:
        candidate_count: The Sobol points among which starts are selected.
        start_count: The starts of the local optimiser.
        max_rounds: The limit of Gauss-Newton iterations.
        reference_draw_count: The draws of θ over which the surrogate's error covariance is
            averaged.
        alternative_lengthscales: The discrepancy's lengthscales that are compared with the default
            of 1.
        min_values_per_curve: A curve with fewer values does not determine its latents.
        max_jacobian_size: A larger Jacobian is not kept in memory for decoding at each step.
    """

    candidate_count: int = 256
    start_count: int = 12
    max_rounds: int = 8
    reference_draw_count: int = 4
    alternative_lengthscales: tuple[float, ...] = (0.4, 3.0)
    min_values_per_curve: int = 40
    max_jacobian_size: int = 3 * 10**7


SEARCH = SearchConfig()


def requires_decoding(response: ObservationModel) -> bool:
    """Return whether the data constrain the latents too weakly for one linearisation to hold."""
    if not response.has_curves:
        return True
    data, weights = response.data, response.weights
    if weights.numel() * response.free.shape[1] > SEARCH.max_jacobian_size:
        return False
    # The latents that are not free follow θ only through the response.
    latent_variances = response.model.compute_latent_mean(response.model.training_inputs).var(1)
    free_fraction = (
        latent_variances[response.free[response.free < response.latent_count]].sum()
        / latent_variances.sum()
    )
    return bool(
        data.view
        or weights.count_nonzero(2).min() < SEARCH.min_values_per_curve
        or free_fraction < 0.99
    )


def _find_initial_scores(response: ObservationModel, seed: int) -> Tensor:
    """Return scores `(·, q)` of θ that fit a subset of the measurements, the best first."""
    subset = response.with_data(response.data.subsample(6 if response.has_curves else 40, 100))
    counts = subset.weights.count_nonzero((1, 2))
    floor = (0.05 * subset.weights.amax((1, 2)) * subset.block_std) ** 2 + 1e-100

    def potential(scores: Tensor) -> Tensor:
        squares = (
            subset.compute_residuals(subset.mean(subset.data.x, subset.priors(scores)))
            .square()
            .sum((2, 3))
        )
        log_residuals = (squares / counts.clamp_min(1) + floor).log() @ counts.clamp_max(100).to(
            scores
        )
        return (log_residuals + scores.square().sum(1)) / 2

    candidates = 1.2 * sobol_scores(SEARCH.candidate_count, len(subset.priors.names), seed).to(
        subset.unit
    )
    values = torch.cat([potential(part) for part in candidates.split(32)]).nan_to_num(torch.inf)
    return find_local_minima(potential, _select_starts(candidates, values, candidates[:, 0]), 30)[0]


def _select_starts(candidates: Tensor, potentials: Tensor, keys: Tensor) -> Tensor:
    """Select the best candidate in each stratum of `keys`, so the starts span several basins."""
    strata = keys.argsort().tensor_split(SEARCH.start_count)
    return torch.stack([candidates[stratum[potentials[stratum].argmin()]] for stratum in strata])


def _take_gauss_newton_step(
    response: ObservationModel, stage: ObservationLinearization, target: Tensor, noise: Tensor
) -> tuple[Tensor, bool]:
    """Backtrack from `target` `(n, Z)`, and report whether the full step was linear."""
    steps, count = (
        response.scale_free_latents(target - stage.z),
        response.weights.count_nonzero((1, 2)),
    )
    for step_fraction in (1.0, 0.5, 0.2, 0.05):
        z, expected = (
            stage.z.lerp(target, step_fraction),
            stage.predict_sum_of_squares(step_fraction * steps),
        )
        rows = [slice(k, k + 20) for k in range(0, len(z), 20)]
        sums_of_squares = [
            response.select_observations(k).compute_residuals(z[None, k])[0].square().sum((1, 2))
            for k in rows
        ]
        actual = torch.stack(sums_of_squares).sum(0)
        limit = stage.predict_sum_of_squares(0 * steps).maximum(2 * expected + noise * count)
        if (actual <= limit).all():
            break
    is_linear = ((actual - expected).abs() < noise * (1 + 0.003 * count)).all()
    return z, step_fraction == 1 and bool(is_linear)


def build_likelihood(
    unknowns: Unknowns, reference: Reference, decodes_response: bool
) -> Likelihood:
    """Build the likelihood at `reference`, decoding the response at each θ if requested."""
    response = unknowns.response
    stage, error = (
        linearize_observations(response, reference.z, decodes_response),
        SurrogateError(response, reference.draws),
    )
    return Likelihood(unknowns, reference, stage, error)


def _select_lengthscale(likelihood: Likelihood, position: Tensor) -> Tensor:
    """Select the discrepancy's lengthscale; an alternative must lower the potential by 1."""
    best, length = (
        find_local_minima(likelihood.potential, position[None])[1][0] - 1,
        likelihood.reference.length,
    )
    for lengthscale in length.new_tensor(SEARCH.alternative_lengthscales):
        reference = replace(likelihood.reference, length=lengthscale)
        trial = Likelihood(
            likelihood.unknowns,
            reference,
            likelihood.stage,
            likelihood.error,
            likelihood.projection,
        )
        if (value := find_local_minima(trial.potential, position[None])[1][0]) < best:
            best, length = value, lengthscale
        del trial
    return length


def build_likelihood_at_mode(
    unknowns: Unknowns, seed: int, callback: Callback | None
) -> tuple[Likelihood, StudentTMixtureProposal]:
    """Alternate Gauss-Newton steps on the observations' latents with a search over the unknowns.

    Args:
        unknowns: The default priors and the observation model.
        seed: The seed of the starts and of the reference's draws of θ.
        callback: Receives a `Progress` after each iteration.

    Returns:
        The likelihood, and a mixture with one component at each mode.
    """
    response = unknowns.response
    size, scale_count, noise_count = unknowns.sizes
    starts = pad(
        response.priors.positions(_find_initial_scores(response, seed)),
        (0, scale_count + noise_count),
    )
    theta = unknowns.decode_positions(starts[:1]).theta
    z, noise = response.mean(response.data.x, theta)[0], torch.ones_like(response.unit[:, 0])
    if noise_count:
        subset = response.select_observations(slice(20))
        squares = subset.compute_residuals(z[None, :20])[0].square().sum((1, 2))
        noise = (squares / subset.weights.count_nonzero((1, 2)).clamp_min(1)).clamp(1e-4, 1)
        starts[:, -noise_count:] = compute_noise_scores(noise)
    reference = Reference(theta[0], theta, z, noise, z.new_ones(()))
    likelihood, position = _refine_reference(unknowns, reference, starts, seed, callback)
    starts[:, size:] = position[:, size:]
    return likelihood, find_modes(likelihood.potential, torch.cat([position, starts]))


def rebuild_likelihood_at_mode(
    unknowns: Unknowns,
    reference: Reference,
    prior_positions: Tensor,
    seed: int,
    callback: Callback | None,
) -> tuple[Likelihood, StudentTMixtureProposal]:
    """Rebuild the likelihood at the mode under another prior, where its approximations must hold.

    Args:
        unknowns: The new prior and its parameterisation.
        reference: The reference point under the default priors.
        prior_positions: Draws `(m, d)` from the new prior, among which the starts are selected.
        seed: The seed of the reference's draws of θ.
        callback: Receives a `Progress` after each iteration.

    Returns:
        The likelihood, and a mixture with one component at each mode.
    """
    decodes_response = requires_decoding(unknowns.response)
    potential = build_likelihood(unknowns, reference, decodes_response).potential
    potentials = evaluate_in_batches(potential, prior_positions, 32)
    starts = _select_starts(prior_positions, potentials, prior_positions[:, 0])
    starts = find_local_minima(potential, starts)[0]
    del potential  # frees its likelihood before the next is built
    likelihood, position = _refine_reference(unknowns, reference, starts, seed, callback)
    return likelihood, find_modes(likelihood.potential, torch.cat([position, starts]))


def _refine_reference(
    unknowns: Unknowns, reference: Reference, starts: Tensor, seed: int, callback: Callback | None
) -> tuple[Likelihood, Tensor]:
    """Alternate between finding the mode `(1, d)` and rebuilding the likelihood there."""
    response, generator, position = unknowns.response, create_generator(seed), starts[:1]
    decodes_response = requires_decoding(response)
    for round_index in range(SEARCH.max_rounds):
        likelihood = build_likelihood(unknowns, reference, decodes_response)
        modes = find_modes(likelihood.potential, position if round_index else starts[:4])
        position = modes.centres[modes.weights.argmax()][None]
        state = unknowns.decode_positions(position)
        z, is_linear = _take_gauss_newton_step(
            response,
            likelihood.stage,
            likelihood.compute_fitted_latents(position[0]),
            state.noise[0],
        )
        if callback is not None:
            callback(Progress("search", float(likelihood.potential(position)), 0.0))
        length = reference.length
        if round_index == 1 and unknowns.discrepancy and response.design and len(z) > 5:
            length = _select_lengthscale(likelihood, position[0])
        is_noise_stable = (state.noise[0] / reference.noise).log().abs().max() < 0.5
        if round_index and is_linear and is_noise_stable and length == reference.length:
            break
        if round_index < SEARCH.max_rounds - 1:
            del likelihood  # before the next is built
        offsets = (
            sample_standard_normal(
                generator, z, SEARCH.reference_draw_count // 2, position.shape[1]
            )
            @ modes.factor.mT
        )
        draws = unknowns.decode_positions(position + torch.cat([offsets, -offsets])).theta
        reference = Reference(state.theta[0], draws, z, state.noise[0], length)
    return likelihood, position
