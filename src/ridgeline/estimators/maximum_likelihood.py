"""`MaximumLikelihoodGP`: the algorithm of the active-subspace talk."""

import math
from itertools import count
from typing import Any

import gpytorch
import pandas as pd
import torch
from torch import Tensor

from ridgeline.core.errors import InputError, format_items, validate_integer
from ridgeline.core.progress import Callback, Progress, part_of
from ridgeline.core.randomness import create_generator, sample_standard_normal
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.inference.ascent import OPTIMIZERS
from ridgeline.inference.exact_gp import PlainFit, PlainModel
from ridgeline.inference.model_selection import ModelSelectionResult
from ridgeline.kernels.base_kernels import Link, SmoothLink
from ridgeline.numerics.manifolds import orthonormalise

_BATCH_ENTRIES = 2**22


def _compute_bic(fit: PlainFit, runs: int) -> Tensor:
    size = fit.projection.numel() + fit.scales.numel()
    return fit.log_likelihood.nan_to_num(-math.inf) - 0.5 * size * math.log(runs)


class MaximumLikelihoodGP(SubspaceSurrogate):
    """The kernel k₀(Wᵀx, Wᵀx′) at its maximum likelihood, with the dimension chosen by BIC.

    It is a baseline: unless there are several runs for each entry of W it overfits, and its
    prediction intervals, which take W as known, are far too narrow. Use `SubspaceGP`.

    Args:
        active_dim: The dimension of the subspace, or None to fit each one up to `max_dim`.
        max_dim: The largest dimension to fit.
        optimizer: "cayley", the talk's alternation of Cayley steps in W and quasi-Newton steps in
            the other parameters, or geoopt's Riemannian "adam" or "sgd".
        starts: The number of random initial points.
        rounds: The number of rounds. Each start gets a fifth of them, and the best one continues.
        kernel: The GPyTorch kernel k₀. The default is the squared exponential.
        keep_outliers, seed, device: As for `SubspaceSurrogate`.
    """

    kind = "maximum_likelihood_gp"
    default_link = SmoothLink

    def __init__(
        self,
        *,
        active_dim: int | None = None,
        max_dim: int = 4,
        optimizer: str = "cayley",
        starts: int = 4,
        rounds: int = 80,
        kernel: gpytorch.kernels.Kernel | None = None,
        keep_outliers: bool | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(
            active_dim=active_dim,
            kernel=kernel,
            keep_outliers=keep_outliers,
            seed=seed,
            device=device,
        )
        self.max_dim = max_dim
        self.optimizer = optimizer
        self.starts = starts
        self.rounds = rounds

    @property
    def bic(self) -> Any:
        """log L − ½ k ln N for each dimension that was fitted; the highest was kept.

        L is of the standardised output, and k counts W's D·d entries and the other parameters. It
        is a DataFrame with columns "log_likelihood" and "bic", or a list for several outputs.
        """
        tables = self._get_selections("dimension", "log_likelihood", "bic")
        return self._unwrap_single_output(
            [pd.DataFrame(table).set_index("dimension") for table in tables]
        )

    def _maximize_likelihood(
        self, model: PlainModel, starts: Tensor, callback: Callback | None
    ) -> PlainFit:
        if self.optimizer not in OPTIMIZERS:
            raise InputError(
                f"optimizer is {self.optimizer!r}; use one of {format_items(OPTIMIZERS)}."
            )
        ascend, x, calls = OPTIMIZERS[self.optimizer], model.x, count(1)
        rounds = validate_integer(self.rounds, "rounds", minimum=5)
        batches, trial_rounds = starts.split(max(1, _BATCH_ENTRIES // len(x) ** 2)), rounds // 5

        def observe(values: Tensor) -> None:
            if callback is not None:
                loss = -float(values.nan_to_num(-math.inf).max()) / len(x)
                fraction = next(calls) / (rounds + (len(batches) - 1) * trial_rounds)
                callback(Progress(f"dimension {starts.shape[-1]}", loss, fraction))

        trials = [ascend(model, model.start(batch), trial_rounds, observe) for batch in batches]
        best_trial = PlainFit(*map(torch.cat, zip(*trials, strict=True))).best()
        return model.fit_scales(ascend(model, best_trial, rounds - trial_rounds, observe), 30)

    def _search_output(self, model: PlainModel, callback: Callback | None) -> ModelSelectionResult:
        x, expected = model.x, self._get_requested_dim()
        max_dim = min(validate_integer(self.max_dim, "max_dim"), x.shape[1], len(x) - 1)
        dims, fits = [expected] if expected else list(range(1, max_dim + 1)), list[PlainFit]()
        for k, dim in enumerate(dims):
            starts = sample_standard_normal(
                create_generator(self.seed),
                x,
                validate_integer(self.starts, "starts"),
                x.shape[1],
                dim,
            )
            if fits:  # half of them build on the last fit
                starts[: len(starts) // 2, :, :-1] = fits[-1].projection
            progress = part_of(callback, k, len(dims))
            fits.append(self._maximize_likelihood(model, orthonormalise(starts)[0], progress))

        def compute_scores() -> Tensor:
            return torch.cat([_compute_bic(fit, len(x)) for fit in fits])

        # A spare direction eases the search, so the winner may only have escaped a poor optimum.
        for k in range(len(dims) - 1, 0, -1):
            if compute_scores().argmax() == k:
                columns = fits[k].projection[0]
                reduced_starts = torch.stack(
                    [columns.roll(shift, 1)[:, 1:] for shift in range(dims[k])]
                )
                alternatives = fits[k - 1], self._maximize_likelihood(model, reduced_starts, None)
                fits[k - 1] = max(alternatives, key=lambda fit: float(_compute_bic(fit, len(x))))
        best, values = (
            fits[int(compute_scores().argmax())],
            torch.cat([fit.log_likelihood for fit in fits]),
        )
        table = {
            "dimension": x.new_tensor(dims).long(),
            "log_likelihood": values,
            "bic": compute_scores(),
        }
        stack = model.stack(best, projection_known=False)
        return ModelSelectionResult(stack, subspace=best.projection[0], selection=table)

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        return [
            self._search_output(PlainModel.of(x, column, link), part_of(callback, k, y.shape[1]))
            for k, column in enumerate(y.mT)
        ]
