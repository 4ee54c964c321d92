"""What a surrogate says about new runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ridgeline.core.arrays import Array
from ridgeline.core.errors import validate_probability

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


_ARRAY_MEMBERS = "ndim", "dtype", "size", "T", "reshape", "ravel", "squeeze", "astype", "tolist"


def _convert_to_arrays(values: object) -> object:
    if isinstance(values, list | tuple):
        return (list if isinstance(values, list) else tuple)(map(_convert_to_arrays, values))
    return np.asarray(values) if isinstance(values, Prediction) else values


def moments(decode: Callable[[Tensor], Tensor], mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of decode(N(mean, std²)), by Gauss-Hermite quadrature."""
    nodes, weights = mean.new_tensor(_NODES), mean.new_tensor(_WEIGHTS / _WEIGHTS.sum())
    centre = decode(mean)  # taken out first, so that a large offset costs no digits
    values = (decode(mean + nodes.view(-1, *[1] * mean.ndim) * std) - centre).movedim(0, -1)
    shift = values @ weights
    return centre + shift, ((values - shift[..., None]) * weights.sqrt()).norm(dim=-1)


@dataclass(frozen=True, eq=False)
class Prediction(np.lib.mixins.NDArrayOperatorsMixin):
    """The distribution of a new run at each point, noise included, in the user's units.

    In NumPy's functions, arithmetic and indexing it acts as its mean, as scikit-learn expects.

    Attributes:
        mean: The predictive mean, of shape `(n, ...)`.
        std: The predictive standard deviation, of the same shape.
        compute_at_score: A function from a standard normal score to the quantile at that score.
        outside: A mask of shape `(n,)`: the points with an input beyond the range of the runs.
    """

    mean: Array
    std: Array
    compute_at_score: Callable[[float], Array] = field(repr=False)
    outside: Array = field(default=None, kw_only=True)

    def quantile(self, probability: float) -> Array:
        """Compute the value that a new run stays below with this `probability`.

        Returns:
            The quantile, in the shape of `mean`.

        Raises:
            InputError: If `probability` is not in (0, 1).
        """
        return self.compute_at_score(
            NormalDist().inv_cdf(validate_probability(probability, "The probability"))
        )

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Compute the central interval `(low, high)`, asymmetric if the output was transformed.

        Args:
            level: The probability that the interval contains a new run.

        Returns:
            The two bounds, each in the shape of `mean`.

        Raises:
            InputError: If `level` is not in (0, 1).
        """
        level = validate_probability(level, "level")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `mean`."""
        return tuple(self.mean.shape)

    def __len__(self) -> int:
        return len(self.mean)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        mean = self.mean.detach().cpu().numpy() if torch.is_tensor(self.mean) else self.mean
        return np.array(mean, dtype=dtype, copy=copy)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *arguments: object, **options: object
    ) -> object:
        outputs = options.get("out")
        if isinstance(outputs, tuple) and any(each is self for each in outputs):
            del options["out"]  # `prediction += 1` makes an array
        return getattr(ufunc, method)(*map(_convert_to_arrays, arguments), **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Iterable[object],
        options: Mapping[str, object],
    ) -> object:
        options = {name: _convert_to_arrays(value) for name, value in options.items()}
        return function(*map(_convert_to_arrays, arguments), **options)

    def __getitem__(self, key: object) -> Array:
        return self.mean[key]

    def __getattr__(self, name: str) -> object:
        if name not in _ARRAY_MEMBERS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.mean, name)

    def __repr__(self) -> str:
        count = 0 if self.outside is None else int(self.outside.sum())
        flag = f", {count} outside the runs' range" if count else ""
        mean = np.array2string(np.asarray(self), threshold=6)
        return f"Prediction(shape={self.shape}, mean={mean}{flag})"
