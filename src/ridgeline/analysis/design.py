"""Space-filling designs of runs."""

__lazy_modules__ = ["scipy.stats"]

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import qmc
from torch import Tensor
from torch.distributions import Distribution, Uniform

from ridgeline.analysis.inputs import Copula, Inputs, copula_for
from ridgeline.analysis.marginals import MarginalLike
from ridgeline.core.arrays import Columns, Data
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.randomness import validate_seed

MAX_ENTRIES = 10**8


def _convert_to_normal_scores(levels: np.ndarray) -> Tensor:
    return torch.special.ndtri(torch.from_numpy(levels).clamp(1e-16, 1 - 1e-16))


def sobol_scores(count: int, size: int, seed: int) -> Tensor:
    """The first `count` points of a scrambled Sobol sequence, as independent normal scores."""
    engine = qmc.Sobol(size, seed=np.random.default_rng(validate_seed(seed)))
    return _convert_to_normal_scores(engine.random_base2((count - 1).bit_length())[:count])


def _sample_sobol(copula: Copula, count: int, seed: int) -> Tensor:
    return copula.correlated(sobol_scores(count, len(copula.correlation), seed))


def _sample_latin_hypercube(copula: Copula, count: int, seed: int) -> Tensor:
    """Sample a Latin hypercube, re-paired to have the copula's correlations and no spurious ones.

    That is Iman and Conover's method (1982). It keeps one run in each stratum of each input.
    """
    size = len(copula.correlation)
    engine = qmc.LatinHypercube(size, seed=np.random.default_rng(validate_seed(seed)))
    scores = reference_scores = _convert_to_normal_scores(engine.random(count))
    if count > size:  # the nearest uncorrelated design
        left, _, right = torch.linalg.svd(scores - scores.mean(0), full_matrices=False)
        reference_scores = left @ right
    return scores.sort(0).values.gather(
        0, copula.correlated(reference_scores).argsort(0).argsort(0)
    )


_METHODS = {"lhs": _sample_latin_hypercube, "sobol": _sample_sobol}


def within(bounds: Any, name: str) -> MarginalLike:
    """Convert bounds `(low, high)` to a uniform distribution; return other values unchanged."""
    if np.shape(bounds) != (2,):
        return bounds
    low, high = torch.tensor([*map(float, bounds)], dtype=torch.float64, device="cpu")
    if not (low <= high and (high - low).isfinite()):
        raise InputError(f"The bounds of {name!r} are {low:g} and {high:g}; give (low, high).")
    return Uniform(low, high) if low < high else float(low)


def design(space: Data, count: int, *, method: str = "lhs", seed: int = 0) -> Any:
    """Generate `count` runs that fill bounds or follow distributions.

    Args:
        space: Bounds of shape `(D, 2)`, or distributions as `propagate` takes them. In a dict or
            list, each input may have bounds, a distribution or a fixed number.
        count: The number of runs.
        method: "lhs" for a Latin hypercube, or "sobol", which is best at powers of two and keeps
            its first runs when `count` grows.
        seed: The seed of the random draws.

    Returns:
        The runs, of shape `(count, D)`: a DataFrame for named inputs, and otherwise an array.

    Raises:
        InputError: If `method` is unknown, or the bounds or distributions are invalid.
    """
    if method not in _METHODS:
        raise InputError(f"method is {method!r}; it must be lhs or sobol.")
    is_named = False
    if isinstance(space, Distribution):
        names = [f"x{k}" for k in range((space.batch_shape + space.event_shape).numel())]
    else:
        inputs = space if isinstance(space, Inputs) else Inputs(space)
        given: Any = inputs.marginals
        if isinstance(given, pd.DataFrame):
            given = dict(zip(given.index, given.to_numpy(), strict=True))
        is_named = hasattr(given, "items")
        if not hasattr(given, "__len__") or not len(given):
            raise InputError("Give a design's bounds as (low, high) for each input.")
        pairs = given.items() if is_named else ((f"x{k}", each) for k, each in enumerate(given))
        marginals = {str(name): within(each, name) for name, each in pairs}
        names, space = list(marginals), Inputs(marginals, inputs.correlation)
    count = validate_integer(count, "count", maximum=MAX_ENTRIES // len(names))
    copula = copula_for(space, Columns(names, is_named), "A design")
    runs = copula.values(_METHODS[method](copula, count, seed)).contiguous().numpy()
    return pd.DataFrame(runs, columns=names) if is_named else runs
