"""Batched chains of Pyro's NUTS, and their convergence diagnostics.

The chains form one state, whose density is the product of theirs, so one batched gradient moves
them all. Between trajectories, each chain may move to a draw from a mixture fitted to the modes, by
importance resampling, which mixes between modes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from ridgeline.core.progress import Callback, Progress
from ridgeline.inference.modes import (
    Potential,
    StudentTMixtureProposal,
    compute_lower_factor,
    evaluate_in_batches,
    fit_mixture,
    with_gradient,
)


@dataclass(frozen=True)
class SamplerConfig:
    """The sampler's convergence criteria and limits.

    Attributes:
        max_r_hat: Chains fail at this R-hat or above.
        min_effective_draws: Chains fail below this bulk effective sample size.
        max_divergent_fraction: Chains fail above this fraction of divergent trajectories.
        target_r_hat: Sampling is extended until R-hat is below this.
        target_effective_draws: Sampling is extended until the effective sample size exceeds this.
        target_round_count: The rounds of sampling that aim at those targets. As many again aim only
            at passing with a margin.
        relaxed_r_hat: The target R-hat of those later rounds.
        max_tree_depth: The limit of NUTS's tree depth.
        trajectory_length: The length, in whitened units, that the tree depth is chosen to reach.
        max_proposal_count: The limit of each chain's proposals in one importance-resampling step.
    """

    max_r_hat: float = 1.05
    min_effective_draws: int = 100
    max_divergent_fraction: float = 0.05
    target_r_hat: float = 1.02
    target_effective_draws: int = 400
    target_round_count: int = 4
    relaxed_r_hat: float = 1.04
    max_tree_depth: int = 6
    trajectory_length: float = 2.5
    max_proposal_count: int = 95


SAMPLER = SamplerConfig()


class Chains(NamedTuple):
    """The sampler's output.

    Attributes:
        positions: The draws `(chains, draws, d)`.
        diverged: Whether each draw's trajectory, which all chains share, diverged: `(draws,)`.
    """

    positions: Tensor
    diverged: Tensor


@contextmanager
def disable_validation() -> Iterator[None]:
    """Disable Pyro's and torch's argument checks, and restore both on exit.

    Pyro's own context manager restores torch's flag to the value of Pyro's, which may differ.
    """
    import pyro

    torch_flag = Distribution._validate_args  # noqa: SLF001
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        Distribution.set_default_validate_args(torch_flag)


def diagnose(values: Tensor) -> pd.DataFrame:
    """Compute rank-normalised split R-hat and effective sample sizes.

    Args:
        values: The draws `(chains, draws, k)`.

    Returns:
        A table of k rows with the columns `r_hat`, `ess_bulk` and `ess_tail`.
    """
    from arviz_stats.base import array_stats

    rows = values.permute(2, 0, 1).cpu().numpy()
    with np.errstate(invalid="ignore", divide="ignore"):  # chains that never move give NaN
        columns = {
            "r_hat": array_stats.rhat(rows),
            "ess_bulk": array_stats.ess(rows, method="bulk"),
            "ess_tail": array_stats.ess(rows, method="tail", prob=(0.05, 0.95)),
        }
    return pd.DataFrame(columns).fillna({"r_hat": math.inf, "ess_bulk": 0, "ess_tail": 0})


def _get_worst_diagnostics(diagnostics: pd.DataFrame) -> tuple[float, float]:
    return diagnostics["r_hat"].max(), diagnostics["ess_bulk"].min()


def failure(diagnostics: pd.DataFrame, diverged: Tensor) -> str:
    """Describe why the chains have not converged.

    Args:
        diagnostics: The result of `diagnose`.
        diverged: Whether each trajectory diverged, `(draws,)`.

    Returns:
        A message, or an empty string if they meet the criteria in `SAMPLER`.
    """
    r_hat, effective_draws = _get_worst_diagnostics(diagnostics)
    has_too_few_draws = effective_draws < SAMPLER.min_effective_draws
    criteria = {
        f"R-hat is {r_hat:.3g}": r_hat >= SAMPLER.max_r_hat,
        f"there are {effective_draws:.0f} effective draws": has_too_few_draws,
        f"{int(diverged.sum())} of {len(diverged)} trajectories diverged": (
            diverged.double().mean() > SAMPLER.max_divergent_fraction
        ),
    }
    causes = " and ".join(text for text, is_present in criteria.items() if is_present)
    return causes and f"The chains did not converge: {causes}. Raise warmup and draws."


class _Sampler:
    """NUTS in coordinates that `factor` whitens. Only the potential runs on the device."""

    def __init__(
        self,
        potential: Potential,
        modes: StudentTMixtureProposal,
        factor: Tensor,
        positions: Tensor,
        warmup: int,
        step: float,
        max_tree_depth: int,
    ) -> None:
        from pyro.infer import NUTS

        self._potential, self._modes, self._factor = potential, modes, factor
        self.positions, self._moves = positions, list[Tensor]()
        self._is_adapting = warmup > 0
        self.kernel = NUTS(
            potential_fn=lambda state: potential(self._unwhiten(state)).sum().cpu(),
            step_size=step,
            adapt_mass_matrix=False,
            adapt_step_size=warmup > 0,
            # The joint state of many chains seldom makes a U-turn, so the length is capped too.
            max_tree_depth=min(
                max_tree_depth,
                SAMPLER.max_tree_depth - (warmup > 0),
                max(2, math.ceil(math.log2(SAMPLER.trajectory_length / step))),
            ),
        )
        self.kernel.initial_params = self._whiten_positions()
        with torch.enable_grad():
            self.kernel.setup(warmup)

    def _unwhiten(self, state: dict[str, Tensor]) -> Tensor:
        return state["whitened"].to(self._factor) @ self._factor.mT

    def _whiten_positions(self) -> dict[str, Tensor]:
        rows = torch.linalg.solve_triangular(self._factor, self.positions.mT, upper=False)
        return {"whitened": rows.mT.contiguous().cpu()}

    def _compute_log_weights(self, positions: Tensor, batch_size: int) -> Tensor:
        """Return the log importance weights `(n,)` of `positions` under the mixture."""
        potentials = evaluate_in_batches(self._potential, positions, batch_size)
        return -potentials - self._modes.log_density(positions)

    def _resample_positions(self, proposal_count: int) -> None:
        count = len(self.positions)
        proposals = self._modes.sample(count * proposal_count, torch.default_generator)
        candidates = torch.cat([self.positions, proposals])
        weights = self._compute_log_weights(candidates, 16 * count).view(-1, count).softmax(0)
        indices = torch.multinomial(weights.nan_to_num(1).mT.cpu(), 1)[:, 0]
        self.positions = candidates.view(proposal_count + 1, count, -1)[indices, range(count)]

    def advance(self, proposal_count: int) -> Tensor:
        """Resample among `proposal_count` proposals, run one trajectory, and return `(C, d)`."""
        if proposal_count:
            self._resample_positions(proposal_count)
            self.kernel.clear_cache()
        with torch.enable_grad():
            after = self.kernel.sample(before := self._whiten_positions())
        self.positions = self._unwhiten(after).detach()
        self._moves.append((after["whitened"] - before["whitened"]).detach())
        return self.positions

    def get_traces(self) -> dict[str, float]:
        """Return the statistics of the latest step. Pyro counts no divergences in warm-up."""
        # The kernel's cached energy saves an evaluation of the potential at each step.
        total_potential = float(self.kernel._potential_energy_last)  # noqa: SLF001
        traces = {
            "step_size": float(self.kernel.step_size),
            "mean_potential": total_potential / len(self.positions),
        }
        if not self._is_adapting:
            diagnostics = self.kernel.diagnostics()
            traces["divergence_count"] = float(len(diagnostics["divergences"]))
            traces["acceptance_rate"] = float(diagnostics["acceptance rate"])
        return traces

    def refit_proposal(self, recent_positions: Tensor) -> None:
        """Refit the mixture to draws `(n, d)`, with a new component at the largest weight."""
        log_weights = self._compute_log_weights(recent_positions, 128)
        self._modes = self._modes.add_component(recent_positions[log_weights.argmax()])
        for _ in range(5):
            self._modes = self._modes.refit(recent_positions)

    def estimate_factor(self, recent_positions: Tensor) -> Tensor:
        """Estimate the whitening factor `(d, d)` from the latest positions `(chains, n, d)`.

        Its covariance is the geometric mean of the moves' covariance and the inverse of the
        gradients'. That needs few draws, suits a curved ridge, and is unaffected by resampling
        between modes.
        """
        moves = torch.cat(self._moves[-recent_positions.shape[1] :]).to(recent_positions) / 2**0.5
        gradients = torch.cat(
            [with_gradient(self._potential, each)[1] for each in recent_positions.unbind(1)]
        )
        gradients = (gradients @ self._factor).nan_to_num(0, 0, 0)
        # Clip the gradients, or a chain still far from the mode would dominate the estimate.
        norms = gradients.norm(dim=1, keepdim=True)
        gradients *= (4 * norms.median() / norms).clamp_max(1)

        def compute_second_moment(rows: Tensor) -> Tensor:
            matrix = rows.mT @ rows
            ridge = torch.diag(matrix.diagonal() * len(matrix) / len(rows) + 1e-3)
            return (matrix + ridge) / len(rows)

        root = torch.linalg.cholesky(compute_second_moment(gradients.nan_to_num()))
        values, vectors = torch.linalg.eigh(root.mT @ compute_second_moment(moves) @ root)
        half = torch.linalg.solve_triangular(root.mT, vectors * values.abs() ** 0.25, upper=True)
        return compute_lower_factor(self._factor @ half)


def sample_chains(
    potential: Potential,
    modes: StudentTMixtureProposal,
    *,
    chains: int,
    warmup: int,
    draws: int,
    extend: bool,
    jumps: bool,
    seed: int,
    callback: Callback | None = None,
) -> Chains:
    """Sample a posterior from overdispersed starts, without changing the global random state.

    Args:
        potential: The negative log density `(C,)` at positions `(C, d)`.
        modes: A mixture at the posterior's modes, from `find_modes`.
        chains: The number of chains.
        warmup: The number of adaptation steps.
        draws: The number of draws of each chain in one round.
        extend: Whether to add rounds until the chains meet the targets in `SAMPLER`.
        jumps: Whether to use importance resampling, which helps in a few dozen dimensions at most.
        seed: The random seed.
        callback: Receives a `Progress` after each step, with the traces `step_size` and
            `mean_potential`, and after warm-up `divergence_count` and `acceptance_rate`.

    Returns:
        The draws after warm-up.
    """
    step_count = 0

    def run_steps(sampler: _Sampler, count: int, stage: str) -> Tensor:
        nonlocal step_count
        history = []
        for _ in range(count):
            history.append(sampler.advance(proposal_count))
            step_count += 1
            if callback is not None:
                fraction = min(0.99, step_count / (warmup + draws))
                callback(Progress(stage, math.nan, fraction, sampler.get_traces()))
        return torch.stack(history, 1)

    with torch.random.fork_rng([]), disable_validation(), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        step, proposal_count, max_tree_depth = 0.1, 0, SAMPLER.max_tree_depth
        if jumps:
            modes, efficiency = fit_mixture(potential, modes, 16 * chains, torch.default_generator)
            proposal_count = min(SAMPLER.max_proposal_count, 3 + math.ceil(0.2 / efficiency**2))
            if efficiency > 0.6:  # resampling then does most of the mixing
                max_tree_depth = 2
        starts = modes._replace(factors=1.5 * modes.factors).sample(chains, torch.default_generator)
        starts = torch.where(potential(starts).isfinite()[:, None], starts, modes.centres[0])
        factor = modes.factor
        for count in [max(2, warmup // 5)] * 3:
            sampler = _Sampler(potential, modes, factor, starts, count, step, max_tree_depth)
            recent_positions = run_steps(sampler, count, "warm-up")[:, count // 4 :]
            factor = sampler.estimate_factor(recent_positions)
            starts, step = recent_positions[:, -1], sampler.kernel.step_size
        count = max(2, warmup - step_count)
        sampler = _Sampler(potential, modes, factor, starts, count, step, max_tree_depth)
        starts = run_steps(sampler, count, "warm-up")[:, -1]
        sampler = _Sampler(
            potential, modes, factor, starts, 0, sampler.kernel.step_size, max_tree_depth
        )
        positions = run_steps(sampler, draws, "sampling")
        for round_count in range(1, 2 * SAMPLER.target_round_count if extend else 0):
            r_hat, effective_draws = _get_worst_diagnostics(diagnose(positions))
            # Early rounds aim at the strict targets, and later ones only at passing.
            targets = (
                (SAMPLER.target_r_hat, SAMPLER.target_effective_draws)
                if round_count < SAMPLER.target_round_count
                else (SAMPLER.relaxed_r_hat, 1.5 * SAMPLER.min_effective_draws)
            )
            if r_hat < targets[0] and effective_draws > targets[1]:
                break
            if jumps:
                sampler.refit_proposal(positions[:, -draws:].flatten(0, 1)[:: 1 + chains // 16])
            positions = torch.cat([positions, run_steps(sampler, draws, "sampling")], 1)
    diverged = torch.zeros(positions.shape[1], dtype=torch.bool, device="cpu")
    diverged[sampler.kernel.diagnostics()["divergences"]] = True
    return Chains(positions, diverged)
