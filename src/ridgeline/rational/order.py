"""The lowest order that reaches a tolerance or the noise.

Orders grow geometrically until more poles no longer improve the score, and then shrink from the
best order for as long as the score does not worsen.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ridgeline.rational.search import ROUGH, Search, Trial, exchanged, first_fit, improved, which

_ORDER_GROWTH_FACTOR = 1.35
# Without a tolerance each pole must reduce the loss by this fraction, even where it is significant.
_MIN_POLE_PENALTY = 0.015
# Above this fraction of the data's energy, a loss that hardly falls means many more resonances.
_UNDERFIT_THRESHOLD = 0.03**2
_MAX_RESTART_ORDER = 16  # an order up to which a restart is cheap enough to try always
_WITHIN_TOLERANCE_SCORE = -1e6


def _generate_orders(max_order: int) -> Iterator[int]:
    order = 2
    while order < max_order:
        yield order
        order = 2 * math.ceil(order * _ORDER_GROWTH_FACTOR / 2)
    yield max_order


class _OrderSelection:
    """The fit with the best score so far, for each member."""

    def __init__(self, search: Search, has_tolerance: bool) -> None:
        self.search, self._min_penalty = search, 0 if has_tolerance else _MIN_POLE_PENALTY
        self.score = torch.full_like(search.enough, math.inf)
        self.order = torch.zeros_like(search.enough, dtype=torch.long)
        self._trials: dict[int, Trial] = {}

    def _compute_score(self, members: Tensor, trial: Trial) -> Tensor:
        """Schwarz's criterion over the number of data, with a minimum penalty for each pole."""
        problem, size = self.search.problem, trial.theta.shape[-1]
        order, entries = problem.sections.order(trial.theta), len(problem.ports)
        count = 2 * (problem.weights[members] > 0).sum((1, 2, 3)) * problem.data.shape[2]
        penalty = (size * (entries + 1) * count.double().log() / count).clamp_min(
            self._min_penalty * order
        )
        degrees_of_freedom = (
            count - size * (entries + 1) - entries * len(problem.polynomial)
        ).clamp_min(1)
        is_within_tolerance = trial.loss <= self.search.enough[members]
        lowest = _WITHIN_TOLERANCE_SCORE + order + 0.5 * trial.delays.any(-1).double()
        return torch.where(
            is_within_tolerance, lowest, (trial.merit / degrees_of_freedom).log() + penalty
        )

    def update_best(self, members: Tensor, trial: Trial) -> Tensor:
        """Keep the fits that score better, and say which those are."""
        score, order = (
            self._compute_score(members, trial),
            self.search.problem.sections.order(trial.theta),
        )
        is_better = (score < self.score[members]) | (self.order[members] == 0)
        if order not in self._trials:
            zeros = (part.new_zeros(len(self.order), *part.shape[1:]) for part in trial)
            self._trials[order] = Trial(*zeros)
        improved_members = members[is_better]
        for stored, part in zip(self._trials[order], trial, strict=True):
            stored[improved_members] = part[is_better]
        self.score[improved_members], self.order[improved_members] = score[is_better], order
        return is_better

    def at(self, order: int) -> tuple[Tensor, Trial]:
        members = which(self.order == order)
        return members, self._trials[order].at(members)


def _refit_at_order(search: Search, trial: Trial, order: int) -> Trial:
    theta = search.advice(trial).theta(search.problem.sections.size(order))
    return search.update_convergence_status(
        search.polished(search.relocated(trial._replace(theta=theta), 4), 30)
    )


def _retry_from_initial_poles(
    search: Search, trial: Trial, order: int, should_retry: Tensor
) -> Trial:
    members = which(should_retry & ~trial.settled)
    return improved(trial, members, first_fit(search.at(members), order)) if len(members) else trial


def _increase_order(choice: _OrderSelection, max_order: int, has_tolerance: bool) -> None:
    search, trial = choice.search, None
    members = torch.arange(len(search.enough), device=search.enough.device)
    stall_count = torch.zeros_like(members)
    for order in _generate_orders(max_order):
        part = search.at(members)
        if trial is None:
            trial = first_fit(part, order)
        else:  # a delay or a convention may only show at this order
            trial = _refit_at_order(part, trial, order)
            is_poor = trial.loss > ROUGH * part.problem.energy
            trial = _retry_from_initial_poles(
                part, trial, order, is_poor | (order <= _MAX_RESTART_ORDER)
            )
        stall_count = torch.where(choice.update_best(members, trial), 0, stall_count + 1)
        may_improve = (
            (stall_count < 2)
            | (trial.loss > _UNDERFIT_THRESHOLD * part.problem.energy)
            | has_tolerance
        )
        is_active = (trial.loss > part.enough) & torch.where(
            trial.settled, stall_count == 0, may_improve
        )
        if not is_active.any():
            return
        members, stall_count, trial = (
            members[is_active],
            stall_count[is_active],
            trial.at(is_active),
        )


def _decrease_order(choice: _OrderSelection) -> None:
    for order in range(int(choice.order.max()), 1, -1):
        for decrement in (2, 1):
            if order <= decrement or not (choice.order == order).any():
                continue
            members, before = choice.at(order)
            part = choice.search.at(members)
            trial = _refit_at_order(part, before, order - decrement)
            is_close = ~choice.update_best(members, trial) & (
                trial.loss < 10 * before.loss.maximum(part.enough)
            )
            if is_close.any():
                part, trial = part.at(is_close), trial.at(is_close)
                trial = _retry_from_initial_poles(
                    part,
                    trial,
                    order - decrement,
                    is_close[is_close] & (order <= _MAX_RESTART_ORDER),
                )
                choice.update_best(members[is_close], exchanged(part, trial, 2))


def lowest_orders(
    search: Search, max_order: int, *, has_tolerance: bool
) -> list[tuple[Tensor, Trial]]:
    """The members that came to each order, and their fits."""
    choice = _OrderSelection(search, has_tolerance)
    _increase_order(choice, max_order, has_tolerance)
    _decrease_order(choice)
    return [choice.at(order) for order in choice.order.unique().tolist()]
