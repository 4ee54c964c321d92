"""The modes of a posterior, and a Student-t mixture that approximates it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import FitError
from ridgeline.core.randomness import sample_standard_normal
from ridgeline.numerics.lbfgs import Evaluation, minimize

# The negative log density (C,) at positions (C, d), scaled so that the prior's std is about 1.
Potential = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModeSearchConfig:
    """Settings of the mode search and of the mixture proposal.

    Attributes:
        max_mode_count: The limit of distinct modes. The mixture may have twice as many components.
        max_log_mass_ratio: A mode whose log mass is this far below the largest is dropped.
        hessian_step: The step of the central differences of the gradient.
        degrees_of_freedom: Of each Student-t component.
        max_fit_rounds: The limit of importance-sampling rounds that adapt the mixture.
    """

    max_mode_count: int = 8
    max_log_mass_ratio: float = 10.0
    hessian_step: float = 1e-5
    degrees_of_freedom: int = 10
    max_fit_rounds: int = 16


MODE_SEARCH = ModeSearchConfig()


def with_gradient(potential: Potential, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the potential `(C,)` and its gradient `(C, d)` at `positions` `(C, d)`, detached."""
    with torch.enable_grad():
        values = potential(positions := positions.detach().requires_grad_())
        return values.detach(), torch.autograd.grad(values.sum(), positions)[0]


def compute_lower_factor(half: Tensor) -> Tensor:
    """The Cholesky factor of half·halfᵀ, without squaring its condition number."""
    upper = torch.linalg.qr(half.mT).R
    return upper.mT * upper.diagonal().sign()


def find_local_minima(
    potential: Potential, starts: Tensor, evaluations: int = 80
) -> tuple[Tensor, Tensor]:
    """Minimise `potential` from each start by batched L-BFGS.

    Args:
        potential: A function from positions `(C, d)` to values `(C,)`.
        starts: The initial positions `(C, d)`.
        evaluations: The limit of function evaluations.

    Returns:
        The finite minima `(M, d)` and their values `(M,)`, in ascending order of value.

    Raises:
        FitError: If no start reaches a finite value.
    """

    def objective(positions: Tensor, _: Tensor) -> Evaluation:
        values, gradients = with_gradient(potential, positions)
        return Evaluation(values, gradients, lambda v: v, lambda steps: steps.abs().amax(1))

    positions, values = minimize(objective, starts, evaluations=evaluations, tolerance=0.003)
    if not (finite := values.isfinite()).any():
        raise FitError("The posterior is not finite at any start. Check the data for outliers.")
    values, order = values[finite].sort()
    return positions[finite][order], values


class StudentTMixtureProposal(NamedTuple):
    """A mixture of M multivariate Student-t distributions.

    Attributes:
        centres: The locations `(M, d)`.
        factors: The lower Cholesky factors `(M, d, d)` of the scale matrices.
        weights: The mixture weights `(M,)`.
    """

    centres: Tensor
    factors: Tensor
    weights: Tensor

    def _compute_component_log_densities(self, positions: Tensor) -> Tensor:
        """Return each weighted component's log density `(M, C)`, up to a constant."""
        offsets = (positions - self.centres[:, None]).mT
        squares = torch.linalg.solve_triangular(self.factors, offsets, upper=False).square().sum(1)
        log_normalizers = self.weights.log() - self.factors.diagonal(0, 1, 2).log().sum(1)
        return (
            log_normalizers[:, None]
            - (MODE_SEARCH.degrees_of_freedom + offsets.shape[1])
            / 2
            * (squares / MODE_SEARCH.degrees_of_freedom).log1p()
        )

    def log_density(self, positions: Tensor) -> Tensor:
        """Return the log density `(C,)` at `positions` `(C, d)`, up to a constant."""
        return self._compute_component_log_densities(positions).logsumexp(0)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Return draws `(count, d)`."""
        components = torch.multinomial(self.weights.cpu(), count, True, generator=generator)
        scores = sample_standard_normal(
            generator, self.centres, count, self.centres.shape[1] + MODE_SEARCH.degrees_of_freedom
        )
        scores = (
            scores[:, MODE_SEARCH.degrees_of_freedom :]
            / scores[:, : MODE_SEARCH.degrees_of_freedom].square().mean(1, keepdim=True).sqrt()
        )
        return self.centres[components] + (self.factors[components] @ scores[..., None])[..., 0]

    @property
    def factor(self) -> Tensor:
        """The Cholesky factor `(d, d)` of the weighted mean of the scale matrices."""
        covariances = self.factors @ self.factors.mT
        return torch.linalg.cholesky(torch.tensordot(self.weights, covariances, 1))

    def refit(self, draws: Tensor, weights: Tensor | float = 1.0) -> "StudentTMixtureProposal":
        """Take one EM step on weighted `draws` `(n, d)`, with the current components as a prior."""
        responsibilities, prior_count = (
            self._compute_component_log_densities(draws).softmax(0) * weights,
            5 + draws.shape[1],
        )
        counts = responsibilities.sum(1, keepdim=True)
        centres = (responsibilities @ draws + prior_count * self.centres) / (counts + prior_count)
        offsets = draws - centres[:, None]
        scatter = (
            offsets.mT * responsibilities[:, None]
        ) @ offsets + prior_count * self.factors @ self.factors.mT
        factors = torch.linalg.cholesky(scatter / (counts + prior_count)[..., None])
        return StudentTMixtureProposal(
            centres, factors, 0.8 * counts[:, 0] / counts.sum() + 0.2 / len(counts)
        )

    def add_component(self, centre: Tensor | None = None) -> "StudentTMixtureProposal":
        """Add a component at `centre` `(d,)`, or by default one that spans the others."""
        factor, new_weight = self.factor, 0.1
        if centre is None:
            centre, new_weight = self.weights @ self.centres, 0.5
            between = (self.centres - centre).mT * self.weights.sqrt()
            factor = compute_lower_factor(torch.cat([factor, between], 1))
        return StudentTMixtureProposal(
            torch.cat([self.centres, centre[None]]),
            torch.cat([self.factors, factor[None]]),
            torch.cat([(1 - new_weight) * self.weights, self.weights.new_tensor([new_weight])]),
        )


def evaluate_in_batches(potential: Potential, positions: Tensor, size: int) -> Tensor:
    """Evaluate `potential` on `size` rows of `positions` `(C, d)` at a time. NaN becomes inf."""
    return torch.cat([potential(part) for part in positions.split(size)]).nan_to_num(torch.inf)


def fit_mixture(
    potential: Potential, modes: StudentTMixtureProposal, batch: int, generator: torch.Generator
) -> tuple[StudentTMixtureProposal, float]:
    """Adapt a mixture to the posterior by iterated importance sampling.

    Args:
        potential: The negative log posterior.
        modes: The initial mixture.
        batch: The number of positions in one call of `potential`.
        generator: The source of the draws.

    Returns:
        The mixture, and the effective sample size of its importance weights per draw.
    """
    modes, count = modes.add_component() if len(modes.weights) > 1 else modes, 256
    history: list[tuple[Tensor, Tensor]] = []
    for round_index in range(MODE_SEARCH.max_fit_rounds):
        draws = modes.sample(count, generator)
        log_weights = -evaluate_in_batches(potential, draws, batch) - modes.log_density(draws)
        efficiency = float(1 / log_weights.softmax(0).square().sum().nan_to_num(count) / count)
        if efficiency > 0.3 or round_index == MODE_SEARCH.max_fit_rounds - 1:
            break
        # Clipping the largest weights keeps a few draws from dominating the fit.
        weights = (
            log_weights.clamp_max(log_weights.topk(count // 100).values[-1]).softmax(0).nan_to_num()
        )
        history.append((draws, weights / weights.square().sum().clamp_min(1e-9)))
        draws, weights = map(torch.cat, zip(*history, strict=True))
        if round_index and len(modes.weights) < 2 * MODE_SEARCH.max_mode_count:
            modes = modes.add_component(
                draws[-count:][log_weights.argmax()]
            )  # at the largest weight
        for _ in range(3):
            modes = modes.refit(draws, weights)
        count = 128 * draws.shape[1] + 256
    return modes, efficiency


def _decompose_hessian(potential: Potential, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Hessian's eigenvalues, clamped to at least 0.5, and its eigenvectors."""
    steps = MODE_SEARCH.hessian_step * torch.eye(len(centre), **get_tensor_options(centre))
    parts = torch.cat([centre + steps, centre - steps]).split(32)
    above, below = torch.cat([with_gradient(potential, part)[1] for part in parts]).chunk(2)
    hessian = ((above - below) / (4 * MODE_SEARCH.hessian_step)).nan_to_num()
    values, vectors = torch.linalg.eigh(hessian + hessian.mT)
    return values.clamp(0.5, 1e14), vectors


def find_modes(
    potential: Potential, starts: Tensor, evaluations: int = 80
) -> StudentTMixtureProposal:
    """Find the distinct local minima, and drop those of negligible mass.

    Args:
        potential: The negative log posterior.
        starts: The initial positions `(C, d)`.
        evaluations: The optimiser's limit of function evaluations.

    Returns:
        A mixture with Laplace's approximation at each mode as a component.

    Raises:
        FitError: If no start reaches a finite value.
    """
    positions, values = find_local_minima(potential, starts, evaluations)
    modes: list[tuple[Tensor, Tensor, Tensor]] = []
    while len(positions) and len(modes) < MODE_SEARCH.max_mode_count:
        centre, (eigenvalues, eigenvectors) = (
            positions[0],
            _decompose_hessian(potential, positions[0]),
        )
        factor = compute_lower_factor(eigenvectors / eigenvalues.sqrt())
        modes.append((centre, factor, -values[0] - eigenvalues.log().sum() / 2))
        is_distinct = ((positions - centre) @ eigenvectors).square() @ eigenvalues > 9 + len(centre)
        is_remaining = is_distinct & (values < values[0] + 3 * MODE_SEARCH.max_log_mass_ratio)
        positions, values = positions[is_remaining], values[is_remaining]
    centres, factors, masses = map(torch.stack, zip(*modes, strict=True))
    kept = masses > masses.max() - MODE_SEARCH.max_log_mass_ratio
    # Laplace's approximation of the masses is rough, so they are mixed with uniform weights.
    weights = 0.7 * masses[kept].softmax(0) + 0.3 / kept.sum()
    return StudentTMixtureProposal(centres[kept], factors[kept], weights)
