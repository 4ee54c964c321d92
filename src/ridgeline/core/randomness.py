"""Seeded draws, and fresh points that are spread like the runs."""

from numbers import Integral

import torch
from torch import Tensor

from ridgeline.core.errors import InputError


def validate_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise InputError(f"seed is {seed!r}; it must be a whole number from 0.")
    return int(seed)


def create_generator(seed: object) -> torch.Generator:
    """A generator of its own, which leaves the global one alone."""
    return torch.Generator("cpu").manual_seed(validate_seed(seed))


def sample_standard_normal(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    """Standard normal draws, made on the CPU so that a seed means the same on every device."""
    return torch.randn(shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)


def resample(x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` points with the marginals and rank correlations of `x` (n, D): a Gaussian copula."""
    ordered = x.mT.sort().values.contiguous()
    below, through = (
        torch.searchsorted(ordered, x.mT.contiguous(), right=right) for right in (False, True)
    )
    scores = torch.special.ndtri((below + through).to(x) / (2 * len(x)))
    scores = torch.nn.functional.normalize(scores - scores.mean(1, keepdim=True), dim=1)
    levels = torch.special.ndtr(scores @ sample_standard_normal(generator, x, len(x), count))
    return ordered.gather(1, (levels * len(x)).long().clamp_max(len(x) - 1)).mT
