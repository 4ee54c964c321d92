"""The textbook model, g(Wᵀx) plus a constant and noise, as a case of the default's prior."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.core.errors import FitError
from ridgeline.inference.evidence import Candidate
from ridgeline.inference.stacking import StackingResult, compute_small_sample_inflation, held_out
from ridgeline.kernels.base_kernels import Link
from ridgeline.kernels.prior import OFF, Hyperparameters
from ridgeline.numerics.gaussian import gaussian_density, log_density_value
from ridgeline.numerics.lbfgs import Evaluation, minimize
from ridgeline.transforms.output import Warp

# Log scales are held within this, by tanh, and the noise above a fraction of the signal.
_LIMIT, _MIN_NOISE = 20.0, 1e-9


class PlainFit(NamedTuple):
    """B fits: W (B, D, d), the other parameters (B, p), and the log likelihood (B,).

    Those are the logs of the d length scales, the signal and the noise, and the link's own.
    """

    projection: Tensor
    scales: Tensor
    log_likelihood: Tensor

    def best(self, count: int = 1) -> "PlainFit":
        order = self.log_likelihood.nan_to_num(-math.inf).argsort(descending=True)[:count]
        return PlainFit(*(part[order] for part in self))


@dataclass(frozen=True)
class PlainModel:
    """The likelihood of one output `y` (n,) at standardised inputs `x` (n, D)."""

    x: Tensor
    y: Tensor
    warp: Warp
    link: Link

    @classmethod
    def of(cls, x: Tensor, y: Tensor, link: Link) -> "PlainModel":
        return cls(x, y, Warp.of(y, y.new_zeros(())), link)

    def start(self, projection: Tensor, *, length: float = 2.0, noise: float = 0.3) -> PlainFit:
        first = self.x.new_tensor([*[length] * projection.shape[-1], 1.0, noise]).log()
        scales = torch.cat([first, self.link.initial(self.x)]).repeat(len(projection), 1)
        return PlainFit(projection, scales, self.log_likelihood(projection, scales))

    def _unpack(self, projection: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A, the log signal variance, the noise variance (B, 1) and the link's parameters."""
        dim = projection.shape[-1]
        bounded = _LIMIT * torch.tanh(scales[:, : dim + 2] / _LIMIT)
        log_signal = bounded[:, dim]
        noise = bounded[:, -1].exp() + _MIN_NOISE * (1 + log_signal.exp())
        directions = projection * torch.exp(-bounded[:, None, :dim])
        return directions, log_signal, noise[:, None], scales[:, dim + 2 :]

    def log_likelihood(self, projection: Tensor, scales: Tensor) -> Tensor:
        """(B,), of the standardised output, plus the log priors of a user's kernel."""
        directions, log_signal, noise, own = self._unpack(projection, scales)
        active, targets = self.x @ directions, self.warp.targets.expand(len(scales), -1)
        covariance = self.link.covariance(active, active, own, log_signal).matrix + 1
        log_prior = self.link.compute_log_prior(own)
        if covariance.requires_grad:
            return gaussian_density(covariance, noise, targets).log_density + log_prior
        return log_density_value(covariance, noise, targets) + log_prior

    def fit_scales(self, fit: PlainFit, evaluations: int) -> PlainFit:
        """Quasi-Newton steps on everything but W."""

        def objective(scales: Tensor, members: Tensor) -> Evaluation:
            with torch.enable_grad():
                scales = scales.detach().requires_grad_()
                loss = -self.log_likelihood(fit.projection[members], scales)
                (gradient,) = torch.autograd.grad(loss.sum(), scales)
            # Every run informs the noise, and only a few basis functions the others.
            variances = torch.full_like(scales[0], 0.05)
            variances[fit.projection.shape[-1] + 1] = 4 / len(self.x)
            variances[fit.projection.shape[-1] + 2 :] = 1 / (
                20 + self.link.compute_prior_precision(self.x)
            )
            return Evaluation(
                loss.detach(), gradient, variances.mul, lambda step: step.abs().amax(-1)
            )

        scales, loss = minimize(objective, fit.scales, evaluations=evaluations, tolerance=1e-3)
        return PlainFit(fit.projection, scales, -loss)

    def stack(self, fit: PlainFit, *, projection_known: bool) -> StackingResult:
        """The best of these fits as an ensemble of one, whose intervals take W as known.

        If W was fitted to the outputs, the leave-one-out residuals allow for that, so that an
        overfit is not mistaken for a good model.
        """
        projection, scales, log_likelihood = fit.best()
        if not log_likelihood.isfinite().all():
            raise FitError("Every start failed. Look for extreme values among the runs.")
        directions, log_signal, noise, own = self._unpack(projection, scales)
        off, flat = torch.full_like(log_signal, OFF), torch.zeros_like(directions[..., 0])
        hyper = Hyperparameters(
            directions=directions,
            log_column_variance=torch.full_like(directions[:, 0], OFF),
            log_row_variance=flat,
            log_relevance=flat,
            log_link_variance=log_signal,
            log_rest_variance=off,
            log_linear_variance=off,
            log_noise_variance=noise[:, 0].log(),
            bend=torch.zeros_like(off),
            link=own,
        )
        validated = hyper
        if not projection_known:
            validated = hyper._replace(log_column_variance=directions.square().mean(1).log())
        residuals, _ = held_out(
            self.x, Candidate(self.y, validated, 0.0, False), self.warp, self.link
        )
        member, one = Candidate(self.y, hyper, 0.0, False, -float(log_likelihood)), off.new_ones(1)
        return StackingResult(
            [member],
            one,
            self.warp,
            residuals,
            one[0] * compute_small_sample_inflation(len(self.x)) ** 2,
        )
