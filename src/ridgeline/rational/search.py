"""The best fit of a given order: its poles, delays and sign convention.

Most spectra are done after relocation and a polish. One whose residual is not yet noise is also
tried with delays, and then has its least useful sections moved to where the residual is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.rational.delay import (
    delay_guesses,
    detect_conjugate_convention,
    longer_delays,
    scanned_delays,
)
from ridgeline.rational.pole_search import PoleReplacementProposal, advise, residual_of
from ridgeline.rational.problem import Problem, ridge_for
from ridgeline.rational.relocation import relocate, spread_poles
from ridgeline.rational.variable_projection import polish

# A delay, or the other sign convention, must divide the loss by this to be accepted.
_DELAY_PENALTY, _CONJUGATE_PENALTY = 1.25, 2.0
_MAX_STEPS, _TOLERANCE = 60, 3e-4
# Delays in radians at the top of the band: where a polish can start, and the least that is kept.
_MIN_INITIAL_DELAY, _MIN_DELAY = 1e-3, 0.05
ROUGH = 3e-3**2  # of the energy: a loss that a better delay may explain
_EXCHANGES: tuple[dict[str, int], ...] = ({}, {"skipped": 1}, {"rank": 1}, {"spared": 2})


class Trial(NamedTuple):
    """A fit of each of B members. It is `settled` if its error is small enough, or only noise."""

    theta: Tensor
    delays: Tensor
    conjugated: Tensor
    ridge: Tensor
    loss: Tensor
    converged: Tensor
    settled: Tensor

    def at(self, members: Tensor) -> "Trial":
        return Trial(*(part[members] for part in self))

    @property
    def merit(self) -> Tensor:
        """The loss, raised for what the fit assumes."""
        loss = torch.where(self.delays.any(-1), _DELAY_PENALTY * self.loss, self.loss)
        return torch.where(self.conjugated, _CONJUGATE_PENALTY * loss, loss).nan_to_num(torch.inf)


@dataclass(frozen=True)
class Search:
    """The problem, the loss (B,) that is `enough`, and what is open to choice."""

    problem: Problem
    enough: Tensor
    find_delay: bool
    find_sign: bool

    def at(self, members: Tensor) -> "Search":
        return replace(self, problem=self.problem[members], enough=self.enough[members])

    def plain(self, trial: Trial) -> Problem:
        """The problem as this fit sees it, without its delays."""
        problem = self.problem.conjugated(trial.conjugated)
        return problem.advanced(trial.delays) if trial.delays.any() else problem

    def start(self, theta: Tensor) -> Trial:
        all_false = torch.zeros_like(self.enough, dtype=torch.bool)
        delays = theta.new_zeros(len(theta), self.problem.ports.shape[1])
        return Trial(theta, delays, all_false, self.enough, self.enough, all_false, all_false)

    def relocated(self, trial: Trial, steps: int) -> Trial:
        theta, loss = relocate(self.plain(trial), trial.theta, steps, self.enough)
        return trial._replace(theta=theta, loss=loss, ridge=ridge_for(loss, self.problem))

    def polished(
        self, trial: Trial, steps: int = _MAX_STEPS, tolerance: float = _TOLERANCE
    ) -> Trial:
        size, delays = trial.theta.shape[-1], trial.delays if trial.delays.any() else None
        problem, ridge = self.problem.conjugated(trial.conjugated), trial.ridge
        point, loss, converged = polish(
            problem,
            trial.theta,
            delays,
            ridge,
            steps=steps,
            tolerance=tolerance,
            enough=self.enough,
        )
        delays = trial.delays if delays is None else point[:, size:]
        updates = {"theta": point[:, :size], "delays": delays, "converged": converged}
        return trial._replace(**updates, loss=loss, ridge=ridge_for(loss, problem))

    def update_convergence_status(self, trial: Trial) -> Trial:
        """With its `settled`, and without any delay that is too short to be real."""
        if (is_negligible := trial.delays.any(-1) & (trial.delays.amax(-1) < _MIN_DELAY)).any():
            trial = self.polished(trial._replace(delays=trial.delays * ~is_negligible[:, None]))
        settled = trial.loss <= self.enough
        if not settled.all():
            rows = trial.theta.shape[-1] + self.problem.data.shape[2]
            settled |= self.plain(trial).blockwise(_is_noise, rows, trial.theta, trial.ridge)[0]
        return trial._replace(settled=settled)

    def advice(self, trial: Trial) -> PoleReplacementProposal:
        return advise(self.plain(trial), trial.theta, trial.ridge)

    def select_best(
        self, trial: Trial, steps: int, *, relocations: int = 0, **starts: Tensor
    ) -> Trial:
        """Each member's best after a few steps from each of its `starts` (B, C, …), polished."""
        count = len(next(iter(starts.values()))[0])
        members = torch.arange(len(trial.theta), device=trial.theta.device)
        copies = members.repeat_interleave(count)
        repeated_search, flat = (
            self.at(copies),
            {name: part.flatten(0, 1) for name, part in starts.items()},
        )
        candidates = trial.at(copies)._replace(**flat)
        candidates = (
            repeated_search.relocated(candidates, relocations) if relocations else candidates
        )
        candidates = (
            repeated_search.polished(candidates, steps, 10 * _TOLERANCE) if steps else candidates
        )
        return candidates.at(members * count + candidates.merit.view(-1, count).argmin(1))


def _is_noise(problem: Problem, theta: Tensor, ridge: Tensor) -> list[Tensor]:
    """Test whether the residual's lag-1 autocorrelation is consistent with white noise."""
    residual = residual_of(problem, theta, ridge)[0]
    autocorrelation = (residual[..., 1:] * residual[..., :-1].conj()).sum(-1).abs()
    power = torch.view_as_real(residual).square().sum((-2, -1))
    threshold = 2.5 / (problem.weights > 0).sum(-1).clamp_min(1) ** 0.5
    return [autocorrelation.sum((1, 2)) <= (threshold.clamp_max(0.4) * power).sum((1, 2))]


def improved(best: Trial, members: Tensor, candidate: Trial) -> Trial:
    """Replace the fits of `members` by those of `candidate` where its merit is lower."""
    is_better = candidate.merit < best.merit[members]
    indices = (members[is_better],)
    return Trial(
        *(old.index_put(indices, new[is_better]) for old, new in zip(best, candidate, strict=True))
    )


def which(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def _refit_with_delays(search: Search, best: Trial, start: Trial, members: Tensor) -> Trial:
    if not search.find_delay or not len(members):
        return best
    part, start, before = search.at(members), start.at(members), best.at(members)
    candidate = part.select_best(start, 0, relocations=4, delays=delay_guesses(part.plain(start)))
    candidate = improved(candidate, torch.arange(len(members), device=members.device), before)
    guesses = (
        scanned_delays(part.plain(candidate), candidate.theta, candidate.ridge)
        + candidate.delays[:, None]
    )
    candidate = part.select_best(
        candidate, 5, relocations=2, delays=guesses.clamp_min(_MIN_INITIAL_DELAY)
    )
    if not (is_improved := candidate.loss < 0.9 * before.loss).any():
        return best
    part = part.at(is_improved)
    members, candidate = (
        members[is_improved],
        part.update_convergence_status(part.polished(candidate.at(is_improved))),
    )
    best = improved(best, members, candidate)
    # A delay that is a little short is a deep local minimum, with a spare pole making up for it.
    if (should_retry := ~candidate.settled & (candidate.loss > ROUGH * part.problem.energy)).any():
        part, candidate = part.at(should_retry), candidate.at(should_retry)
        guesses = candidate.delays[:, None] + longer_delays(part.problem)
        candidate = part.select_best(candidate, 4, relocations=3, delays=guesses)
        best = improved(
            best, members[should_retry], part.update_convergence_status(part.polished(candidate))
        )
    return best


def first_fit(search: Search, order: int) -> Trial:
    """From evenly spread poles, with each convention and delay that the data hints at."""
    start = search.start(spread_poles(search.problem, order))
    best = search.update_convergence_status(search.polished(search.relocated(start, 10)))
    if search.find_sign and len(members := which(detect_conjugate_convention(search.problem))):
        part, conjugate_start = search.at(members), start._replace(conjugated=~start.conjugated)
        candidate = part.update_convergence_status(
            part.polished(part.relocated(conjugate_start.at(members), 10))
        )
        best = improved(best, members, candidate)
        best = _refit_with_delays(search, best, conjugate_start, members[~best.settled[members]])
    return _refit_with_delays(search, best, start, which(~best.settled))


def exchanged(search: Search, best: Trial, rounds: int) -> Trial:
    """Move sections for as long as that helps."""
    members, size = which(~best.settled), best.theta.shape[-1]
    for _ in range(rounds * (size > 1)):
        if not len(members):
            break
        part, before = search.at(members), best.at(members)
        proposal = part.advice(before)
        starts = [proposal.theta(size, **{"spared": 1} | move) for move in _EXCHANGES]
        candidate = part.select_best(before, 8, theta=torch.stack(starts, 1))
        is_close = candidate.loss < 1.1 * before.loss
        if not is_close.any():
            break
        members, part, before = members[is_close], part.at(is_close), before.at(is_close)
        candidate = part.update_convergence_status(part.polished(candidate.at(is_close)))
        best = improved(best, members, candidate)
        members = members[(candidate.loss < 0.98 * before.loss) & ~candidate.settled]
    return best


def finished(search: Search, trial: Trial) -> Trial:
    """Continue each optimisation that reached its step limit, at a looser tolerance."""
    if not len(members := which(~trial.converged)):
        return trial
    continued = search.at(members).polished(trial.at(members), 2 * _MAX_STEPS, 10 * _TOLERANCE)
    return Trial(
        *(old.index_put((members,), new) for old, new in zip(trial, continued, strict=True))
    )
