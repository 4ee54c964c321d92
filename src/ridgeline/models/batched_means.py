"""The posterior means of many outputs and members at once.

Samplers and optimisers ask for a few points many times, and a loop over the members would then be
nearly all overhead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.numerics.autograd import BackwardContext

if TYPE_CHECKING:
    from ridgeline.inference.model_selection import Output


_CHUNK_ENTRIES, _MAX_CACHED_ENTRIES = 2**19, 2**22


class _Term(NamedTuple):
    """Σⱼ weightsⱼ k(‖(x − xⱼ) @ mapping‖), added to one output."""

    output: int
    mapping: Tensor
    runs: Tensor
    weights: Tensor


class _Terms:
    """Of one kernel, padded to one size. `smooth` is the squared exponential, and else the IMQ."""

    def __init__(self, terms: Sequence[_Term], outputs: int, smooth: bool) -> None:
        size, count = max(t.mapping.shape[1] for t in terms), max(len(t.runs) for t in terms)
        self.smooth, self.rows = smooth, max(1, _CHUNK_ENTRIES // (count * len(terms)))
        self.rows *= 1 if terms[0].runs.is_cpu else 64
        self.mappings = torch.stack([pad(t.mapping, (0, size - t.mapping.shape[1])) for t in terms])
        runs = torch.stack([pad(t.runs, (0, 0, 0, count - len(t.runs))) for t in terms])
        weights = torch.stack([pad(t.weights, (0, count - len(t.runs))) for t in terms])[..., None]
        centres, ones = runs @ self.mappings, torch.ones_like(weights)
        squares = centres.square().sum(2, keepdim=True) + (not smooth)
        self.right = torch.cat([-2 * centres, ones, squares], 2).mT.contiguous()
        self.right *= -0.5 / math.log(2) if smooth else 1
        self.moments = weights * torch.cat([ones, centres], 2)
        self.weights = weights.mT.contiguous()
        self.outputs = torch.eye(outputs, dtype=runs.dtype, device=runs.device)[
            :, [t.output for t in terms]
        ]

    def __call__(self, x: Tensor, slopes: bool) -> tuple[Tensor, Tensor]:
        """Values (T, n), and if asked their gradients (T, n, d) in the mapped points."""
        points = x @ self.mappings
        squares = points.square().sum(2, keepdim=True)
        matrix = torch.cat([points, squares, torch.ones_like(squares)], 2) @ self.right
        matrix = matrix.exp2_() if self.smooth else matrix.rsqrt_()
        if not slopes:
            return matrix.mul_(self.weights).sum(2), points[..., :0]
        values = (matrix @ self.weights.mT)[..., 0]
        sums = (
            matrix if self.smooth else matrix**3 if matrix.requires_grad else matrix.pow_(3)
        ) @ self.moments
        return values, torch.addcmul(sums[..., 1:], sums[..., :1], points, value=-1)


class _SumContext(BackwardContext, Protocol):
    """The context of `_Sum`, with the attributes that its `forward` sets."""

    terms: _Terms
    slopes: Tensor

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _SumContext, x: Tensor, terms: _Terms, slopes: bool) -> Tensor:
        parts = [terms(part, slopes) for part in x.split(terms.rows)]
        values, ctx.slopes = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        ctx.terms = terms
        ctx.save_for_backward(x)
        return terms.outputs @ values

    @staticmethod
    def backward(ctx: _SumContext, upstream: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        # For a second derivative, the gradients are computed again where autograd can follow.
        slopes = ctx.terms(x, True)[1] if torch.is_grad_enabled() else ctx.slopes
        point_gradients = (ctx.terms.outputs.mT @ upstream)[..., None] * slopes
        return (point_gradients @ ctx.terms.mappings.mT).sum(0), None, None


class BatchedMeans:
    """A map from inputs (n, D) to the latent means (P, n) of outputs fitted on these runs."""

    def __init__(self, outputs: Sequence[Output], runs: Tensor) -> None:
        self._centre = runs.nanmedian(0).values
        self._linear = runs.new_zeros(len(outputs), runs.shape[1] + 1)
        is_large = (
            sum(out.blend.x.numel() * len(out.blend.posteriors) for out in outputs)
            > _MAX_CACHED_ENTRIES
        )
        self._others = {
            k: out
            for k, out in enumerate(outputs)
            if is_large or out.refined or not out.blend.radial
        }
        groups: dict[tuple[bool, bool], list[_Term]] = {}
        for k, (rows, scaling, blend, *_) in enumerate(outputs):
            if k in self._others:
                continue
            standardise = scaling.restored(torch.diag(1 / scaling.spread))
            origin, centred = scaling(self._centre[None])[0], runs[rows] - self._centre
            for member_weight, posterior in zip(blend.weights, blend.posteriors, strict=True):
                hyper, weights = posterior.hyper, member_weight * posterior.weights[0]
                slope = (hyper.log_row_variance[0] + hyper.log_linear_variance).exp()
                slope = slope * (weights @ posterior.x)
                self._linear[k] += pad(standardise @ slope, (1, 0))
                self._linear[k, 0] += weights.sum() + origin @ slope
                residual_mapping = standardise * (0.5 * hyper.log_relevance).exp()
                term = _Term(k, residual_mapping, centred, weights * hyper.log_rest_variance.exp())
                groups.setdefault((False, True), []).append(term)
                for smooth, length, log in posterior.link.radial(hyper.link) if hyper.dim else ():
                    mapping = standardise @ hyper.directions[0] / length
                    term = _Term(
                        k, mapping, centred, weights * (hyper.log_link_variance + log).exp()
                    )
                    groups.setdefault((smooth, False), []).append(term)
        self._terms = [_Terms(each, len(outputs), smooth) for (smooth, _), each in groups.items()]

    def __call__(self, x: Tensor) -> Tensor:
        centred, slopes = x - self._centre, x.requires_grad and torch.is_grad_enabled()
        means = torch.addmm(self._linear[:, :1], self._linear[:, 1:], centred.mT)
        for terms in self._terms:
            means = means + _Sum.apply(centred, terms, slopes)
        for k, output in self._others.items():
            means[k] = output.process.mean(output.scaling(x))
        return means
