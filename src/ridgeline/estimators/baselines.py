"""Baseline models, which follow the same protocol."""

__lazy_modules__ = ["sklearn.linear_model"]

import math

import torch
from sklearn.linear_model import BayesianRidge
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.core.progress import Callback
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.inference.evidence import Candidate, fit_candidates
from ridgeline.inference.initialization import plain_start
from ridgeline.inference.model_selection import ModelSelectionResult
from ridgeline.inference.stacking import stack
from ridgeline.kernels.base_kernels import Link, SmoothLink
from ridgeline.transforms.output import Warp


class _Baseline(SubspaceSurrogate):
    """A model without active variables, and so without a kernel on them."""

    default_link = SmoothLink

    def _get_requested_dim(self) -> int | None:
        if self.kernel is not None:
            raise InputError(f"{type(self).__name__} takes no kernel; SubspaceGP does.")
        return super()._get_requested_dim()


class ARDGP(_Baseline):
    """One Gaussian process with a length scale for each input, and no output transform."""

    kind = "ard_gp"

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        starts = [plain_start(x, column, link, spread=1.5, warped=False) for column in y.mT]
        return [
            ModelSelectionResult(stack(x, [each], link))
            for each in fit_candidates(x, starts, link, evaluations=80)
        ]


class LinearModel(_Baseline):
    """Bayesian ridge regression."""

    kind = "linear"

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        results = []
        for column in y.mT:
            targets = Warp.of(column, x.new_zeros(())).targets
            ridge = BayesianRidge().fit(x.cpu().numpy(), targets.cpu().numpy())
            hyper = plain_start(x, column, link, spread=0, warped=False).hyper._replace(
                log_rest_variance=x.new_full((1,), -40.0),
                log_linear_variance=x.new_full((1,), -math.log(ridge.lambda_)),
                log_noise_variance=x.new_full((1,), -math.log(ridge.alpha_)),
                log_relevance=torch.zeros_like(x[:1]),
            )
            results.append(
                ModelSelectionResult(stack(x, [Candidate(column, hyper, 0.0, False, 0.0)], link))
            )
        return results
