"""Which candidates are fitted, and in what order. Each stage is one batch over all outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ridgeline.core.errors import FitError
from ridgeline.core.progress import Callback, Progress
from ridgeline.core.threads import limit_threads
from ridgeline.inference.evidence import Candidate, fit_candidates, select_best
from ridgeline.inference.initialization import (
    leading_directions,
    plain_start,
    ridge_start,
    rough_starts,
)
from ridgeline.inference.stacking import StackingResult, held_out, stack
from ridgeline.kernels.base_kernels import KernelLink, Link
from ridgeline.models.posterior import Posterior
from ridgeline.transforms.output import Warp

# Prior spreads of the inputs' log variances: a few inputs dominate, or all count alike.
_SPARSE_PRIOR_SCALE, _UNIFORM_PRIOR_SCALE = 1.5, 0.3
_DIMS, _WIDE_DIM = (2, 3, 5), 10
_EVALUATIONS, _REFINING_EVALUATIONS = 50, 20
# The warp is fitted by likelihood, which can favour a floor of tiny outputs over the errors that
# users see. A strong one is dropped if that leaves less than this fraction of its error.
_STRONG_WARP_THRESHOLD, _UNWARPED_GAIN = 1.0, 0.85
# The search uses this many runs, or three for each input; the winners are then refined on all.
_SEARCH_RUNS = 600

# The fraction of the work that is done when each stage starts and ends.
_STAGES = {
    "all inputs": (0.0, 0.2),
    "first directions": (0.2, 0.3),
    "without the transform": (0.3, 0.4),
    "all inputs again": (0.4, 0.4),
    "several directions": (0.4, 0.7),
    "many directions": (0.7, 0.75),
    "all runs and inputs": (0.75, 0.8),
    "all runs": (0.8, 1.0),
}

Groups = list[list[Candidate]]  # for each output


def _fit(
    stage: str,
    x: Tensor,
    groups: Groups,
    link: Link,
    callback: Callback | None,
    evaluations: int = _EVALUATIONS,
) -> Groups:
    first, last = _STAGES[stage]

    def observe(fraction: float, loss: float, traces: dict[str, float]) -> None:
        assert callback is not None
        callback(Progress(stage, loss, first + fraction * (last - first), traces))

    starts = [start for group in groups for start in group]
    fitted = iter(
        fit_candidates(x, starts, link, evaluations=evaluations, observe=callback and observe)
    )
    return [[next(fitted) for _ in group] for group in groups]


def _create_ard_starts(x: Tensor, y: Tensor, link: Link, warped: bool) -> list[Candidate]:
    sparse, even = (
        plain_start(x, y, link, spread=s, warped=warped)
        for s in (_SPARSE_PRIOR_SCALE, _UNIFORM_PRIOR_SCALE)
    )
    return [sparse, *rough_starts(sparse, x), even]


def _compute_loo_error(x: Tensor, candidate: Candidate, link: Link) -> float:
    """The leave-one-out error, with the warp undone."""
    warp = Warp.of(candidate.y, candidate.hyper.bend[0])
    residuals, _ = held_out(x, candidate, warp, link)
    errors = (warp.decode(warp.targets - residuals) - candidate.y) / warp.span
    return float(errors.norm().nan_to_num(torch.inf))


class _CandidatePool:
    """One output's fitted candidates. The best sparse plain one guides the later starts."""

    def __init__(self, x: Tensor, plain: list[Candidate], link: Link) -> None:
        self.candidates = plain
        self.guide = select_best(
            [candidate for candidate in plain if candidate.spread == _SPARSE_PRIOR_SCALE]
        )
        if not math.isfinite(self.guide.loss):
            raise FitError("The fit failed at its start. Look for extreme values among the runs.")
        targets = Warp.of(self.guide.y, self.guide.hyper.bend[0]).targets
        gradients = Posterior(x, targets, self.guide.hyper, link).gradients()
        self.leading = leading_directions(x, targets, gradients)

    def start(self, dim: int, *, warped: bool = True) -> Candidate:
        warped = warped and self.guide.warped
        return ridge_start(
            self.guide, self.leading[:, :dim], spread=_SPARSE_PRIOR_SCALE, warped=warped
        )


def _search_candidates(
    x: Tensor, outputs: Sequence[Tensor], link: Link, dim: int | None, callback: Callback | None
) -> Groups:
    fit = partial(_fit, x=x, link=link, callback=callback)
    ard_candidates = fit(
        "all inputs", groups=[_create_ard_starts(x, y, link, True) for y in outputs]
    )
    pools = [_CandidatePool(x, group, link) for group in ard_candidates]
    first = fit("first directions", groups=[[pool.start(dim or 1)] for pool in pools])

    unwarped_starts = [
        [pool.start(dim or 1, warped=False)]
        if warped.hyper.bend.abs() > _STRONG_WARP_THRESHOLD
        else []
        for pool, (warped,) in zip(pools, first, strict=True)
    ]
    for k, unwarped in enumerate(fit("without the transform", groups=unwarped_starts)):
        if unwarped and _compute_loo_error(
            x, unwarped[0], link
        ) < _UNWARPED_GAIN * _compute_loo_error(x, first[k][0], link):
            (refitted,) = fit(
                "all inputs again", groups=[_create_ard_starts(x, outputs[k], link, False)]
            )
            pools[k], first[k] = _CandidatePool(x, refitted, link), []
        pools[k].candidates += first[k] + unwarped
    if isinstance(link, KernelLink):  # a candidate without active variables would not use it
        for pool in pools:
            pool.candidates = [each for each in pool.candidates if each.hyper.dim]
    if dim is not None:
        return [pool.candidates for pool in pools]

    max_dim = min(x.shape[1], len(x) - 1)
    dims = sorted({min(d, max_dim) for d in _DIMS} - {1})
    multidimensional = fit(
        "several directions", groups=[[pool.start(d) for d in dims] for pool in pools]
    )
    candidates = [
        pool.candidates + group for pool, group in zip(pools, multidimensional, strict=True)
    ]
    wider = [
        [pool.start(min(_WIDE_DIM, max_dim))]
        if select_best(group).hyper.dim == _DIMS[-1] < max_dim
        else []
        for pool, group in zip(pools, candidates, strict=True)
    ]
    return [a + b for a, b in zip(candidates, fit("many directions", groups=wider), strict=True)]


def search(
    x: Tensor, outputs: Sequence[Tensor], link: Link, dim: int | None, callback: Callback | None
) -> list[StackingResult]:
    """The ensemble for each output (n,), none of them constant, of standardised inputs (n, D)."""
    count = max(_SEARCH_RUNS, 3 * x.shape[1])
    if len(x) <= 4 * count // 3:
        return [
            stack(x, group, link) for group in _search_candidates(x, outputs, link, dim, callback)
        ]

    # Evenly through the sorted runs, and with each output's extremes so that its warp carries over.
    even = torch.linspace(0, len(x) - 1, count, device=x.device).round().long()
    extremes = torch.stack([index for y in outputs for index in (y.argmin(), y.argmax())])
    rows = torch.cat([even, extremes]).unique()
    with limit_threads(len(rows)):
        groups = _search_candidates(x[rows], [y[rows] for y in outputs], link, dim, callback)
    selected = [
        [replace(member, y=y) for member in stack(x[rows], group, link).members]
        for y, group in zip(outputs, groups, strict=True)
    ]

    def refine(stage: str, ridges: bool) -> Groups:
        starts = [[each for each in group if bool(each.hyper.dim) == ridges] for group in selected]
        return _fit(stage, x, starts, link, callback, _REFINING_EVALUATIONS)

    pairs = zip(refine("all runs and inputs", False), refine("all runs", True), strict=True)
    return [stack(x, ard_candidates + ridges, link) for ard_candidates, ridges in pairs]
