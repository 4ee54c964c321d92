"""The distribution of a model's inputs, in each of the ways that users give one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from ridgeline.analysis.marginals import Marginal, marginals_of, seeded_sample
from ridgeline.core.arrays import Columns, Data, Grid, as_grid
from ridgeline.core.domain import InputDomain
from ridgeline.core.errors import InputError, format_items
from ridgeline.core.randomness import validate_seed

_CPU = torch.device("cpu")

type Correlation = ArrayLike | pd.DataFrame | Mapping[tuple[str | int, str | int], float] | None


@dataclass(frozen=True)
class Inputs:
    """One distribution for each of `D` inputs, coupled by a Gaussian copula.

    Attributes:
        marginals: The distributions, in a list or by name. A number fixes its input.
        correlation: That of the inputs' normal scores, and so of the inputs themselves where they
            are normal: a matrix `(D, D)`, a DataFrame, or `{("a", "b"): 0.8}`.
    """

    marginals: Sequence[Any] | Mapping[Any, Any]
    correlation: Correlation = None


class Source(Protocol):
    def chunks(self, count: int, rows: int, seed: int) -> Iterator[Tensor]:
        """`count` points (…, D) on the CPU, `rows` at a time."""


def _compute_chunk_sizes(count: int, rows: int) -> list[int]:
    return [min(rows, count - first) for first in range(0, count, rows)]


@dataclass(frozen=True)
class Copula:
    """Inputs as functions of normal scores with this `correlation` (D, D)."""

    values: Marginal
    correlation: Tensor

    @property
    def linked(self) -> list[int]:
        """The inputs that are correlated with another."""
        return ((self.correlation != 0).sum(0) > 1).nonzero()[:, 0].tolist()

    def correlated(self, scores: Tensor) -> Tensor:
        """Independent scores (n, D) made into the copula's."""
        return scores @ torch.linalg.cholesky(self.correlation).mT if self.linked else scores

    def chunks(self, count: int, rows: int, seed: int) -> Iterator[Tensor]:
        # NumPy samples normals faster than torch.
        generator = np.random.default_rng(validate_seed(seed))
        for size in _compute_chunk_sizes(count, rows):
            scores = torch.from_numpy(generator.standard_normal((size, len(self.correlation))))
            yield self.values(self.correlated(scores))


@dataclass(frozen=True)
class _Joint:
    distribution: Distribution

    def chunks(self, count: int, rows: int, seed: int) -> Iterator[Tensor]:
        generator = np.random.default_rng(validate_seed(seed))
        for size in _compute_chunk_sizes(count, rows):
            yield seeded_sample(self.distribution, size, int(generator.integers(2**62)))


@dataclass(frozen=True)
class Given:
    """Points that the user has drawn."""

    points: Grid
    columns: Columns

    def chunks(self, count: int, rows: int, seed: int) -> Iterator[Tensor]:
        return (part.detach() for part in self.columns.chunks(self.points, rows, _CPU))


def find_position(key: object, names: Sequence[str], what: str) -> int:
    if str(key) in names:
        return names.index(str(key))
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return int(key)
    raise InputError(f"{what} names {key!r}, which is not among the inputs {format_items(names)}.")


def _build_correlation_matrix(given: Correlation, names: Sequence[str], order: list[int]) -> Tensor:
    """The matrix over `names`. A bare matrix has its inputs in this `order`."""
    matrix = np.eye(len(names))
    if isinstance(given, Mapping):
        for pair, value in given.items():
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise InputError(f"The correlation's key {pair!r} is not a pair of inputs.")
            first, second = (find_position(key, names, "The correlation") for key in pair)
            if given.get(pair[::-1], value) != value:
                raise InputError(
                    f"The correlation of {format_items(pair)} is given twice, differently."
                )
            matrix[first, second] = matrix[second, first] = value
    elif given is not None:
        if isinstance(given, pd.DataFrame):
            order = [find_position(key, names, "The correlation") for key in given.columns]
            given = given.loc[given.columns] if set(given.index) == set(given.columns) else given
        values = np.asarray(given.detach().cpu().double() if torch.is_tensor(given) else given)
        if values.shape != (len(order),) * 2:
            raise InputError(
                f"The correlation has shape {values.shape}; it needs a row and a column "
                f"for each of {len(order)} inputs."
            )
        matrix[np.ix_(order, order)] = values
    is_valid = np.allclose(matrix, matrix.T, atol=1e-6) and np.allclose(np.diag(matrix), 1)
    if not is_valid or np.abs(matrix).max() > 1 + 1e-6:
        raise InputError("Correlations must be symmetric, from -1 to 1, and 1 on the diagonal.")
    min_eigenvalue = np.linalg.eigvalsh(matrix)[0] if given is not None else 1.0
    if min_eigenvalue < -1e-5:
        raise InputError(
            "These correlations contradict each other "
            f"(their matrix has eigenvalue {min_eigenvalue:.2g}). "
            "If a and b both follow c closely, they must be correlated too."
        )
    # Inputs that are tied exactly make the matrix singular.
    jitter = max(0, 1e-10 - 2 * min_eigenvalue)
    return torch.from_numpy(((matrix + matrix.T) / 2 + jitter * np.eye(len(names))) / (1 + jitter))


def _check_size(size: int, names: Sequence[str]) -> None:
    if size != len(names):
        raise InputError(
            f"The distribution describes {size} input{'s' * (size != 1)}, but the model has "
            f"{len(names)}: {format_items(names)}. Give one joint distribution, or one for each."
        )


def _build_copula(inputs: Inputs, names: Sequence[str]) -> Copula:
    given = inputs.marginals
    if isinstance(given, Mapping | pd.Series):
        order = [find_position(key, names, "The distribution") for key, _ in given.items()]
        if missing := [name for k, name in enumerate(names) if k not in order]:
            raise InputError(f"The distribution lacks the inputs {format_items(missing)}.")
        given = [value for _, value in given.items()]
    else:
        order = list(range(len(given)))
    _check_size(len(given), names)
    maps = {k: marginals_of(each, repr(names[k])) for k, each in zip(order, given, strict=True)}
    for k, (_, size) in maps.items():
        if size != 1:
            raise InputError(f"The distribution of {names[k]!r} has {size} variables, not one.")

    def values(scores: Tensor) -> Tensor:
        rows = scores.mT.contiguous()
        return torch.stack([maps[k][0](row[:, None])[:, 0] for k, row in enumerate(rows)]).mT

    return Copula(values, _build_correlation_matrix(inputs.correlation, names, order))


def _build_joint_source(distribution: Distribution, names: Sequence[str]) -> Source:
    _check_size((distribution.batch_shape + distribution.event_shape).numel(), names)
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    correlation = None
    if isinstance(distribution, MultivariateNormal) and not distribution.batch_shape:
        covariance = distribution.covariance_matrix.double()
        std = covariance.diagonal().sqrt()
        correlation = covariance / std / std[:, None]
        distribution = Normal(distribution.mean.double(), std)
    if distribution.event_shape:
        return _Joint(distribution)
    values, size = marginals_of(distribution, "the inputs")
    return Copula(values, _build_correlation_matrix(correlation, names, list(range(size))))


def complete_marginals(distribution: Data, domain: InputDomain) -> tuple[Data, list[str]]:
    """Give placeholders to the constant and tied inputs that a distribution by name omits.

    Returns:
        The distribution, and the omitted names, which `domain.apply_ties` sets in its samples.
    """
    inputs = Inputs(distribution) if isinstance(distribution, Mapping) else distribution
    if not isinstance(inputs, Inputs) or not isinstance(inputs.marginals, Mapping):
        return distribution, []
    given = [
        domain.names[find_position(key, domain.names, "The distribution")]
        for key in inputs.marginals
    ]
    omitted = [name for name in domain.dependent_names if name not in given]
    correlation = inputs.correlation
    if omitted and not isinstance(correlation, Mapping | pd.DataFrame | None):
        correlation = _build_correlation_matrix(
            correlation, domain.names, [*map(domain.names.index, given)]
        )
        correlation = pd.DataFrame(correlation.numpy(), domain.names, domain.names)
    return Inputs({**inputs.marginals, **dict.fromkeys(omitted, 0.0)}, correlation), omitted


def source_for(distribution: Data, columns: Columns) -> Source:
    """What draws these columns from a joint distribution, one for each column, or given points."""
    names = list(columns.names)
    if isinstance(distribution, Distribution):
        return _build_joint_source(distribution, names)
    if isinstance(distribution, Mapping | list | tuple | pd.Series):
        distribution = Inputs(distribution)
    if isinstance(distribution, Inputs):
        return _build_copula(distribution, names)
    if isinstance(distribution, Tensor | np.ndarray | pd.DataFrame):
        return Given(as_grid(distribution, "The array of samples"), columns)
    return _build_copula(Inputs([distribution]), names)


def sample_inputs(distribution: Data, columns: Columns, count: int) -> Tensor:
    """Sample up to `count` points `(·, D)` from anything that `source_for` takes."""
    return next(source_for(distribution, columns).chunks(count, count, 0))


def copula_for(distribution: Data, columns: Columns, purpose: str) -> Copula:
    source = source_for(distribution, columns)
    if not isinstance(source, Copula):
        raise InputError(
            f"{purpose} needs each input's own distribution. Give one for each, a multivariate "
            "normal, or ridgeline.Inputs(marginals, correlation)."
        )
    return source
