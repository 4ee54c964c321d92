"""Fitting candidates by their Laplace evidence.

With as many entries in A as there are runs, its likelihood's maximum fits the noise. The loss
here is the negative log of the evidence with A integrated out about its current value,

    ½ tᵀK⁻¹t + ½ Σ Aᵢₖ² / (rᵢ cₖ) + ½ log det(K + J S Jᵀ) − log Jacobian of the warp + priors,

where t is the warped output, K its covariance given A, J the Jacobian of the fit in A, and S
the prior covariance of A. It is differentiated through J, so that one line search serves all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.kernels.base_kernels import Link
from ridgeline.kernels.prior import Hyperparameters, covariances, integrated, link_slopes
from ridgeline.numerics.gaussian import gaussian_density, solve
from ridgeline.numerics.lbfgs import Evaluation, minimize
from ridgeline.transforms.output import bend_limits, to_unit, warped_targets

# Covariance entries in one batch. About twenty such matrices are alive during a gradient.
_BATCH_ENTRIES = 2**20
_TOLERANCE = 0.08  # nats per step
# The longest step: in any log variance, and in the active variables' RMS, in length scales.
_MAX_LOG_STEP, _MAX_ACTIVE_STEP = 1.5, 0.4


@dataclass(frozen=True)
class Candidate:
    """One model of the output `y` (n,): a start, or what fitting made of it.

    `spread` is the prior standard deviation of the inputs' log variances about their mean: large
    where a few inputs may dominate, small where all count alike.
    """

    y: Tensor
    hyper: Hyperparameters
    spread: float
    warped: bool
    loss: float = math.inf


def select_best(candidates: Sequence[Candidate]) -> Candidate:
    """The one with the best evidence."""
    return min(candidates, key=lambda candidate: candidate.loss)


def _saturate(warp_parameter: Tensor, limits: Tensor, curve: Callable[[Tensor], Tensor]) -> Tensor:
    """Bound the warp parameter by tanh, or invert that. A clamp would stall the line search."""
    limit = torch.where(warp_parameter < 0, limits[..., 0], limits[..., 1])
    return limit * curve(warp_parameter / limit.clamp_min(1))


class _Objective:
    """The loss of a batch, over vectors in which all members have the widest one's columns.

    A vector holds A over a stretch of each column; the log stretches and log c before
    stretching; the inputs' log r and log relevance, as multiples of the spread about their
    levels; six scalars; and the link's own parameters. The stretch is redundant, and lets a
    length scale move in one coordinate rather than in D.
    """

    def __init__(self, x: Tensor, starts: Sequence[Candidate], link: Link) -> None:
        self.x, self.link = x, link
        self.dims = [start.hyper.dim for start in starts]
        inputs, dim, kernel_parameters = x.shape[1], max(self.dims), link.initial(x)
        self.sizes = [inputs * dim, dim, dim, inputs, inputs, 6, len(kernel_parameters)]
        self.unit = torch.stack([to_unit(start.y) for start in starts])
        self.spread = x.new_tensor([[start.spread] for start in starts])
        warped = x.new_tensor([[start.warped] for start in starts])
        self.bend_limits = warped * bend_limits(self.unit)
        self.used = x.new_tensor([[k < used for k in range(dim)] for used in self.dims])
        self.start = torch.stack(
            [self._pack(*pair) for pair in zip(starts, self.bend_limits, strict=True)]
        )

        # Prior mean, prior standard deviation, and a rough posterior variance to scale steps by.
        level = -1 - math.log(inputs)
        table = [(0.0, math.inf, 0.03)] * dim + [(0.0, math.inf, 0.1)] * dim
        table += [(0.0, 1.0, 0.3)] * (2 * inputs)
        table += [(level, 2.0, 0.1), (0.0, 3.0, 0.3), (-1.0, 4.0, 0.15), (level, 3.0, 0.2)]
        table += [(-5.0, 5.0, 0.1), (0.0, 2.0, 0.03)]
        # A parameter with a prior of the user's has that one alone.
        pairs = zip(
            kernel_parameters.tolist(), link.compute_prior_precision(x).tolist(), strict=True
        )
        table += [
            (value, math.inf if precision else 5.0, 0.3 / (1 + 0.3 * precision))
            for value, precision in pairs
        ]
        self.prior_mean, self.prior_std, self.step_scale = x.new_tensor(table).T

    def _pack(self, start: Candidate, bend_limits: Tensor) -> Tensor:
        hyper, missing = start.hyper, (0, self.sizes[1] - start.hyper.dim)
        level = hyper.log_relevance.mean(-1)
        parts = [
            pad(hyper.directions, missing),
            self.x.new_zeros(self.sizes[1]),
            pad(hyper.log_column_variance, missing),
            hyper.log_row_variance / start.spread,
            (hyper.log_relevance - level) / start.spread,
            level,
            hyper.log_link_variance,
            hyper.log_rest_variance,
            hyper.log_linear_variance,
            hyper.log_noise_variance,
            _saturate(
                hyper.bend, bend_limits, lambda fraction: fraction.clamp(-0.99, 0.99).atanh()
            ),
            hyper.link,
        ]
        return torch.cat([part.flatten() for part in parts])

    def unpack(self, points: Tensor, members: Tensor) -> tuple[Hyperparameters, Tensor]:
        """The hyperparameters, and each column's stretch (B, 1, d), which is 0 for padding."""
        entries, log_stretch, columns, rows, relevance, scalars, kernel_parameters = points.split(
            self.sizes, -1
        )
        level, link, residual, linear, noise, warp_parameter = scalars.unbind(-1)
        spread, stretch = self.spread[members], (log_stretch.exp() * self.used[members])[:, None]
        hyper = Hyperparameters(
            entries.view(len(points), self.sizes[3], self.sizes[1]) * stretch,
            columns + 2 * log_stretch,
            spread * rows,
            level[:, None] + spread * relevance,
            link,
            residual,
            linear,
            noise,
            _saturate(warp_parameter, self.bend_limits[members], torch.tanh),
            kernel_parameters,
        )
        return hyper, stretch

    def compute_traces(self) -> dict[str, float]:
        """Describe the best candidate of the last evaluation.

        The angle is the largest principal one, in degrees, between its subspace and its start's.
        """
        points, members, loss = self._last_evaluation
        best = int(loss.nan_to_num(math.inf).argmin())
        member = members[best : best + 1]
        hyper, start = (
            self.unpack(each, member)[0] for each in (points[best : best + 1], self.start[member])
        )
        values = {
            "log_noise_variance": hyper.log_noise_variance,
            "log_residual_variance": hyper.log_rest_variance,
            "warp_parameter": hyper.bend,
        }
        if (dim := self.dims[int(member)]) and hyper.directions.isfinite().all():
            first, second = (torch.linalg.qr(h.directions[0, :, :dim]).Q for h in (hyper, start))
            cosine = torch.linalg.svdvals(first.mT @ second)[-1:].clamp_max(1)
            values |= {
                "log_signal_variance": hyper.log_link_variance,
                "subspace_angle": cosine.acos().rad2deg(),
            }
        return dict(zip(values, torch.cat([*values.values()]).tolist(), strict=True))

    def __call__(self, points: Tensor, members: Tensor) -> Evaluation:
        x, entries = self.x, self.sizes[0]
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            hyper, stretch = self.unpack(points, members)
            targets, log_jacobian, _, _ = warped_targets(self.unit[members], hyper.bend)
            terms, noise = covariances(x, x, hyper, self.link), hyper.noise_variance
            penalty = ((points[:, entries:] - self.prior_mean) / self.prior_std).square().sum(-1)
            if hyper.dim:
                weights = solve(terms.total, noise, targets)
                slopes = link_slopes(terms, weights, hyper)
                density = gaussian_density(
                    integrated(terms, slopes, slopes), noise, torch.zeros_like(targets)
                )
                rows, columns = hyper.log_row_variance, hyper.log_column_variance
                prior_std = torch.exp(0.5 * (rows[..., None] + columns[:, None]))
                # Each active variable is expected to span about one length scale.
                size = (columns + rows.logsumexp(-1, keepdim=True)) * self.used[members] / 3
                penalty = penalty + (hyper.directions / prior_std).square().sum((1, 2))
                penalty = penalty + size.square().sum(-1) + (targets * weights).sum(-1)
            else:
                density = gaussian_density(terms.total, noise, targets)
            loss = 0.5 * penalty - density.log_density - log_jacobian
            loss = loss - self.link.compute_log_prior(hyper.link)
            del terms
            (gradient,) = torch.autograd.grad(loss.sum(), points)
        self._last_evaluation = points.detach(), members, loss.detach()
        if not hyper.dim:
            return Evaluation(
                loss.detach(),
                gradient,
                lambda vector: vector * self.step_scale,
                lambda step: step.abs().amax(-1) / _MAX_LOG_STEP,
            )

        precision, slopes, stretch = density.precision, slopes.detach(), stretch.detach()
        prior_std = prior_std.detach()
        unstretched_std = torch.where(stretch > 0, prior_std / stretch, 0.0)
        row_std = torch.exp(0.5 * rows.detach())[..., None]

        def precondition(vector: Tensor) -> Tensor:
            # A's Gauss-Newton posterior covariance S − S Jᵀ (K + J S Jᵀ)⁻¹ J S, never formed.
            whitened = vector[:, :entries].view_as(prior_std) * unstretched_std
            change = ((x @ (whitened * row_std)) * slopes).sum(-1, keepdim=True)
            whitened = whitened - row_std * (x.mT @ (slopes * (precision @ change)))
            others = vector[:, entries:] * self.step_scale
            return torch.cat([(whitened * unstretched_std).flatten(1), others], -1)

        def compute_step_norm(step: Tensor) -> Tensor:
            displacement = x @ (step[:, :entries].view_as(prior_std) * stretch)
            active = displacement.norm(dim=(1, 2)) / (_MAX_ACTIVE_STEP * math.sqrt(len(x)))
            return active.maximum(step[:, entries:].abs().amax(-1) / _MAX_LOG_STEP)

        return Evaluation(loss.detach(), gradient, precondition, compute_step_norm)


def fit_candidates(
    x: Tensor,
    starts: Sequence[Candidate],
    link: Link,
    *,
    evaluations: int,
    observe: Callable[[float, float, dict[str, float]], None] | None = None,
) -> list[Candidate]:
    """Fit starts, of any outputs, in batches. Either all have active variables or none has.

    `observe` is given the fraction of the work that is done, the best loss per run, and traces.
    """
    size = max(1, _BATCH_ENTRIES // len(x) ** 2)
    fitted = []
    for first in range(0, len(starts), size):
        batch = starts[first : first + size]

        objective = _Objective(x, batch, link)

        def report(
            count: int, loss: Tensor, done: int = first, objective: _Objective = objective
        ) -> None:
            assert observe is not None
            fraction = (done + len(objective.dims) * count / evaluations) / len(starts)
            observe(
                fraction,
                float(loss.nan_to_num(math.inf).min()) / len(x),
                objective.compute_traces(),
            )

        points, losses = minimize(
            objective,
            objective.start,
            evaluations=evaluations,
            tolerance=_TOLERANCE,
            observe=observe and report,
        )
        batch_hyper, _ = objective.unpack(points, torch.arange(len(batch), device=x.device))
        losses = losses.nan_to_num(math.inf, math.inf)
        for index, (start, loss) in enumerate(zip(batch, losses.tolist(), strict=True)):
            hyper = Hyperparameters(*(value[index : index + 1] for value in batch_hyper))
            hyper = hyper._replace(
                directions=hyper.directions[..., : start.hyper.dim],
                log_column_variance=hyper.log_column_variance[..., : start.hyper.dim],
            )
            fitted.append(replace(start, hyper=hyper, loss=loss))
    return fitted
