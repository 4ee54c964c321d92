"""Which sections a fit could spare, and where it needs more."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from ridgeline.rational.problem import Problem, as_real

_CANDIDATE_COUNT = 128  # centre frequencies for a new section
_WIDTHS = (0.5, 2.0, 8.0)  # in spacings of those frequencies


def residual_of(problem: Problem, theta: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted residual (B, G, K, F), the coefficients (B, G, K, N) and their R factor."""
    padded = problem.padded(theta.shape[-1])
    projection = padded.project(padded.basis(theta)[0], ridge)
    along, left = projection.split(as_real(padded.data))
    residual = torch.view_as_complex(left.unflatten(-1, (-1, 2)))[..., : len(problem.omega)]
    return residual, projection.coefficients(along), projection.triangle


class PoleReplacementProposal(NamedTuple):
    """A fit's sections (B, S, 2), most useful first, and new ones, most promising first."""

    own: Tensor
    single: Tensor  # (B, 1): a real pole, for an odd order
    new: Tensor

    def theta(self, size: int, *, spared: int = 0, rank: int = 0, skipped: int = 0) -> Tensor:
        """θ of this size, with `spared` sections replaced, from the `rank`th least useful up."""
        count = size // 2
        kept = max(0, min(count, self.own.shape[1]) - spared)
        turn = max(0, kept - rank)
        own = torch.cat([self.own[:, :turn], self.own[:, turn + spared : kept + spared]], 1)
        new = self.new.roll(-skipped, 1)[:, : count - own.shape[1]]
        return torch.cat([own.flatten(1), new.flatten(1), self.single[:, : size % 2]], 1)


def _compute_loss_reductions(coefficients: Tensor, triangle: Tensor, count: int) -> Tensor:
    """How much loss (B, count) each section saves, with the others refitted."""
    identity = torch.eye(triangle.shape[-1], dtype=triangle.dtype, device=triangle.device)
    rows = torch.linalg.solve_triangular(triangle, identity, upper=True)[:, :, : 2 * count]
    rows = rows.unflatten(2, (count, 2))
    pairs = coefficients[..., : 2 * count].mT.unflatten(2, (count, 2))
    return (pairs * torch.linalg.solve_ex(rows @ rows.mT, pairs).result).sum((1, 3, 4))


def _rank_candidate_resonances(problem: Problem, residual: Tensor) -> Tensor:
    """Resonances (B, candidates, 2), by their match with the residual; local peaks come first."""
    omega = problem.omega
    levels = torch.linspace(0, 1, _CANDIDATE_COUNT + 1, dtype=omega.dtype, device=omega.device)
    edges = omega.quantile(levels)
    centres = (edges[1:] + edges[:-1]) / 2
    widths = (
        omega.new_tensor(_WIDTHS)[:, None] * edges.diff() * max(1, _CANDIDATE_COUNT / len(omega))
    )
    shapes = 1 / torch.complex(widths[..., None], omega - centres[:, None])
    shapes = torch.nn.functional.normalize(shapes, dim=-1).flatten(0, 1)
    matches = torch.view_as_real(residual.flatten(1, 2) @ shapes.mH).square().sum((1, 3))
    gain, width = matches.unflatten(1, widths.shape).max(1)
    peak = gain >= max_pool1d(gain, 5, 1, 2)
    order = (gain + peak * gain.amax(-1, keepdim=True)).argsort(-1, descending=True)
    chosen = widths[width.gather(1, order), order]
    return problem.sections.resonances(centres[order], chosen)


def advise(problem: Problem, theta: Tensor, ridge: Tensor) -> PoleReplacementProposal:
    """For a problem whose delays are out."""
    count = theta.shape[-1] // 2

    def process_block(part: Problem, theta: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
        residual, coefficients, triangle = residual_of(part, theta, ridge)
        return _compute_loss_reductions(coefficients, triangle, count), residual

    loss_reductions, residual = problem.blockwise(
        process_block, theta.shape[-1] + problem.data.shape[2], theta, ridge
    )
    order = loss_reductions.nan_to_num(0).argsort(-1, descending=True)[..., None].expand(-1, -1, 2)
    sections = theta[:, : 2 * count].unflatten(1, (count, 2)).gather(1, order)
    single = pad(theta[:, 2 * count :], (0, 1))[:, :1]
    return PoleReplacementProposal(sections, single, _rank_candidate_resonances(problem, residual))
