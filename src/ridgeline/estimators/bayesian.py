"""`BayesianSubspaceGP`: the directions and every hyperparameter sampled with NUTS."""

import math
import warnings
from dataclasses import replace
from typing import Any

import gpytorch
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ridgeline.core.arrays import get_tensor_options
from ridgeline.core.errors import InputError, validate_integer, validate_probability
from ridgeline.core.progress import Callback
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.inference.directions import find_directions
from ridgeline.inference.mcmc import diagnose, failure, sample_chains
from ridgeline.inference.model_selection import ModelSelectionResult
from ridgeline.inference.modes import find_modes
from ridgeline.inference.stacking import StackingResult
from ridgeline.kernels.base_kernels import DefaultLink, Link
from ridgeline.kernels.prior import OFF, Hyperparameters, covariances
from ridgeline.models.ensemble import StackedEnsemble
from ridgeline.numerics.gaussian import Density, gaussian_density

_MAX_DIM, _MEMBER_COUNT, _PRIOR_SCALE = 4, 24, 1.0
_LOG_NOISE_FRACTION = (
    -2.0
)  # the log of the fraction of h's variance that is confounded with noise, roughly


class _SubspaceLogPosterior:
    """The default's prior, with A = basis @ B and the top of B lower triangular.

    It has no linear term, which could replace a direction and leave it unidentified.

    Rotating the active variables changes neither the prior nor a radial link, so that fixes the
    rotation, at the cost of a Jacobian. A position has B; scores of the input variances, which the
    remainder shares; and scores of the scalars. Its coordinates straighten two curved ridges. B's
    columns are multiples of its diagonal, which is in logarithms, since the runs fix a direction
    far better than its length. And the noise is a fraction of all noise-like variance.
    """

    def __init__(self, x: Tensor, targets: Tensor, projection: Tensor, link: Link) -> None:
        self.x, self.targets, self.link = x, targets, link
        self.inputs, self.dim = projection.shape
        self.basis = torch.linalg.qr(projection, mode="complete").Q
        self.places = torch.tril_indices(self.inputs, self.dim, device=x.device)
        level, kernel_parameters = -math.log(self.inputs), link.initial(x).tolist()
        # A's variance, h's relevance, the variances of g, h and the noise, and the link's own.
        table = [(level - 1, 1.5), (level - 1, 1.0), (0, 1.5), (-4, 2), (-5, 2)]
        self.centre, self.width = x.new_tensor(
            table + [(each, 1.0) for each in kernel_parameters]
        ).mT
        precision = pad(link.compute_prior_precision(x), (len(table), 0))
        self.width, self.has_default_prior = self.width * (1 + precision).rsqrt(), precision == 0
        self.sizes = [self.places.shape[1], self.inputs, len(self.centre)]
        self.unit, self.paired = math.exp(level / 2), torch.tensor([3, 4], device=x.device)
        # The Jacobian: d − k − 1 for the rotation, and D − k for the entries of column k.
        self.powers = (
            self.dim + self.inputs - 1 - 2 * torch.arange(self.dim, **get_tensor_options(x))
        )
        self.diagonal = (self.places[0] == self.places[1]).nonzero()[:, 0]

    def start(self) -> Tensor:
        entries = torch.where(self.places[0] == self.places[1], math.log(0.5), 0).to(self.x)
        return torch.cat([entries, self.x.new_zeros(sum(self.sizes[1:]))])[None]

    def hyper(self, positions: Tensor) -> tuple[Hyperparameters, Tensor]:
        """And the prior's potential."""
        entries, rows, scores = positions.split(self.sizes, 1)
        scalars, logs = self.centre + self.width * scores, entries[:, self.diagonal]
        ratio = scalars[:, 3] - self.centre[4]  # of h's variance to the noise's
        noise = scalars[:, 4] - softplus(
            ratio + scalars[:, 1] - self.centre[1] + _LOG_NOISE_FRACTION
        )
        scalars = scalars.index_copy(1, self.paired, torch.stack([noise + ratio, noise], 1))
        matrix = positions.new_zeros(len(positions), self.inputs, self.dim)
        matrix[:, self.places[0], self.places[1]] = (self.unit * entries).index_fill(
            1, self.diagonal, 1
        )
        directions, spread = self.basis @ (matrix * logs.exp()[:, None]), _PRIOR_SCALE * rows
        variance = (spread + scalars[:, :1])[..., None]
        prior = (directions.square() / variance.exp() + variance).sum((1, 2)) / 2
        prior = (
            prior
            + torch.cat([rows, (scalars - self.centre) / self.width * self.has_default_prior], 1)
            .square()
            .sum(1)
            / 2
        )
        prior = prior - self.link.compute_log_prior(scalars[:, 5:], with_jacobian=True)
        off = torch.full_like(directions[:, 0], OFF)
        link, residual = scalars[:, 2:4].mT
        hyper = Hyperparameters(
            directions,
            off,
            spread,
            spread + scalars[:, 1:2],
            link,
            residual,
            off[:, 0],
            noise,
            0 * prior,
            scalars[:, 5:],
        )
        return hyper, prior - logs @ self.powers

    def density(self, hyper: Hyperparameters) -> Density:
        matrix = covariances(self.x, self.x, hyper, self.link).total
        return gaussian_density(matrix, hyper.noise_variance, self.targets.expand(len(matrix), -1))

    def potential(self, positions: Tensor) -> Tensor:
        hyper, prior = self.hyper(positions)
        return prior - self.density(hyper).log_density


class BayesianSubspaceGP(SubspaceSurrogate):
    """A Gaussian process on a subspace whose posterior is sampled. It predicts with 24 draws.

    `SubspaceGP` gives the initial point and the output transform. `weights`, `angles` and
    `diagnostics` describe the posterior of each output.

    Args:
        active_dim: The dimension of the subspace, or None for that of `SubspaceGP`, up to 4.
        chains: The number of NUTS chains, from 2 to 256.
        warmup: The number of warm-up steps of each chain, at least 10.
        draws: The number of draws of each chain, at least 12. None starts with 120, and extends the
            chains if necessary.
        kernel, keep_outliers, seed, device: As for `SubspaceSurrogate`.
    """

    kind = "bayesian_subspace_gp"
    default_link = DefaultLink
    _max_runs, _max_inputs = 1_000, 200

    def __init__(
        self,
        *,
        active_dim: int | None = None,
        chains: int = 8,
        warmup: int = 150,
        draws: int | None = None,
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
        self.chains = chains
        self.warmup = warmup
        self.draws = draws

    def _get_sampled_bases(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each output's projection (D, d), and the draws' orthonormal bases (S, D, d)."""
        pairs = []
        for out, table in zip(self._fitted, self._get_selections("bases"), strict=True):
            if not table["bases"].size:
                raise InputError("A constant output has no subspace.")
            embedding = np.eye(len(out.scaling.kept))[:, out.scaling.kept.cpu().numpy()]
            bases = table["bases"].reshape(-1, *table["bases"].shape[2:])
            pairs.append((embedding @ out.directions.projection.cpu().numpy(), embedding @ bases))
        return pairs

    def weights(self, level: float = 0.95) -> Any:
        """Tabulate `projection` with credible intervals, by input and direction.

        Each draw is first rotated within its own subspace to lie nearest the projection.

        Args:
            level: The probability of the intervals, in (0, 1).

        Returns:
            A DataFrame of `D * d` rows, with columns "weight", "low" and "high"; a list of them for
                several outputs.

        Raises:
            InputError: If `level` is not in (0, 1), or an output is constant.
        """
        frames, tail = [], (1 - validate_probability(level, "level")) / 2
        for projection, bases in self._get_sampled_bases():
            left, _, right = np.linalg.svd(bases.transpose(0, 2, 1) @ projection)
            low, high = np.quantile(bases @ left @ right, [tail, 1 - tail], axis=0)
            levels = [self.inputs_.names, range(1, projection.shape[1] + 1)]
            index = pd.MultiIndex.from_product(levels, names=["input", "direction"])
            columns = {"weight": projection.ravel(), "low": low.ravel(), "high": high.ravel()}
            frames.append(pd.DataFrame(columns, index))
        return self._unwrap_single_output(frames)

    def angles(self, level: float = 0.95) -> Any:
        """Tabulate the principal angles, in degrees, between `projection` and the draws.

        Args:
            level: The probability of the intervals, in (0, 1).

        Returns:
            A DataFrame of d rows, with columns "median", "low" and "high"; a list of them for
                several outputs.

        Raises:
            InputError: If `level` is not in (0, 1), or an output is constant.
        """
        frames, tail = [], (1 - validate_probability(level, "level")) / 2
        for projection, bases in self._get_sampled_bases():
            degrees = np.degrees(np.arccos(np.linalg.svdvals(projection.T @ bases).clip(0, 1)))
            quantiles = np.quantile(degrees, [0.5, tail, 1 - tail], axis=0).T
            frames.append(
                pd.DataFrame(quantiles, range(1, len(quantiles) + 1), ["median", "low", "high"])
            )
        return self._unwrap_single_output(frames)

    @property
    def diagnostics(self) -> Any:
        """R-hat and effective sample sizes, of quantities that are invariant to rotation and sign.

        It is a DataFrame, or a list of them if several outputs are not constant.
        """
        tables = self._get_selections("bases", "scalars")
        return self._unwrap_single_output(
            [
                _compute_diagnostics(*map(torch.from_numpy, each.values()))
                for each in tables
                if each["bases"].size
            ]
        )

    @property
    def status(self) -> str:
        """Either "ok", or "failed" if the chains of any output did not converge."""
        return (
            "failed"
            if any(each["failed"].any() for each in self._get_selections("failed"))
            else "ok"
        )

    def _sample_posterior(
        self, x: Tensor, initial: StackingResult, link: Link, callback: Callback | None
    ) -> ModelSelectionResult:
        y, expected = initial.members[0].y, self._get_requested_dim()
        projection = find_directions(
            StackedEnsemble.of(x, y, initial, link), initial, expected, self.seed
        ).projection
        target = _SubspaceLogPosterior(
            x, initial.warp.targets, projection[:, : expected or _MAX_DIM], link
        )
        chains = sample_chains(
            target.potential,
            find_modes(target.potential, target.start(), 300),
            chains=validate_integer(self.chains, "chains", minimum=2, maximum=256),
            warmup=validate_integer(self.warmup, "warmup", minimum=10),
            draws=validate_integer(120 if self.draws is None else self.draws, "draws", minimum=12),
            extend=self.draws is None,
            jumps=False,
            seed=self.seed,
            callback=callback,
        )
        positions = chains.positions.flatten(0, 1)
        hyper, _ = target.hyper(positions)
        scalars = torch.stack([hyper.log_noise_variance, hyper.directions.norm(dim=(1, 2))], 1)
        bases, scalars = (
            each.unflatten(0, chains.positions.shape[:2])
            for each in (torch.linalg.qr(hyper.directions).Q, scalars)
        )
        if message := failure(_compute_diagnostics(bases, scalars), chains.diverged):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        member_indices = np.linspace(0, len(positions) - 1, _MEMBER_COUNT).astype(int).tolist()
        members = [
            replace(initial.members[0], hyper=target.hyper(positions[[k]])[0], loss=0.0)
            for k in member_indices
        ]
        one = x.new_ones(_MEMBER_COUNT)
        stack = initial._replace(
            members=members, weights=one / _MEMBER_COUNT, variance_scale=one[0]
        )
        subspace = torch.linalg.eigh((bases @ bases.mT).mean((0, 1)))[1][:, -target.dim :]
        selection = {"bases": bases, "scalars": scalars, "failed": one[:1] * bool(message)}
        return ModelSelectionResult(stack, subspace, selection=selection)

    def _search(
        self, x: Tensor, y: Tensor, gradients: Tensor | None, link: Link, callback: Callback | None
    ) -> list[ModelSelectionResult]:
        starts = super()._search(x, y, gradients, link, None)
        return [self._sample_posterior(x, start.stack, link, callback) for start in starts]


def _compute_diagnostics(bases: Tensor, scalars: Tensor) -> pd.DataFrame:
    inputs, dim = bases.shape[2:]
    fractions = bases.square().sum(3)[..., : inputs * (inputs > dim)]
    names = ["noise", "size of A", *(f"share of input {k}" for k in range(fractions.shape[2]))]
    return diagnose(torch.cat([scalars, fractions], 2)).set_axis(names)
