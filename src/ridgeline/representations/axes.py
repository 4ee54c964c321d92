"""Latent variables: uncorrelated combinations of a link's parameters, the most telling first."""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_AXES = 200


class Axes(NamedTuple):
    """Parameters are `origin` (Z,) + latents (B, U) @ `forward`. If None, they just add."""

    origin: Tensor
    forward: Tensor | None = None

    def parameters(self, latents: Tensor) -> Tensor:
        return self.origin + (latents if self.forward is None else latents @ self.forward)


def principal(z: Tensor, metric: Tensor | None = None, least: float = 1e-14) -> tuple[Axes, Tensor]:
    """The principal axes of parameters (n, Z), and the runs' latents (n, U) along them.

    Distance is zᵀ·metric·z. Axes with under `least` of the variance are dropped.
    """
    origin = z.mean(0)
    centred = measured = z - origin
    if metric is not None:
        scale = metric.diagonal().sqrt().clamp_min(1e-100)
        values, vectors = torch.linalg.eigh(metric / scale / scale[:, None])
        measured = (centred * scale) @ (vectors * values.clamp_min(1e-12).sqrt())
    left, sizes, _ = torch.linalg.svd(measured, full_matrices=False)
    count = min(_MAX_AXES, len(z) - 1, max(1, int((sizes > least**0.5 * sizes.norm()).sum())))
    left, sizes = left[:, :count], sizes[:count].clamp_min(1e-100)
    left = left * (left**3).sum(0).sign().add(0.5).sign()  # the same on every device
    return Axes(origin, left.mT @ centred / sizes[:, None]), left * sizes


def anchored(values: Tensor, most: int, enough: float) -> tuple[Axes, Tensor, int]:
    """Axes whose first latents are single values of the curves (n, T), and how many those are.

    One value is often a simpler function of the inputs than a principal component, which mixes
    them all. Anchors are added until the others' sum of squares about them is `enough`.
    """
    origin = values.mean(0)
    left = centred = values - origin
    chosen: list[int] = []
    while len(chosen) < most and (not chosen or left.square().sum() > enough):
        sizes = left.norm(dim=0)
        explained = (left * (left @ left.mT @ left)).sum(0).clamp_min(0).sqrt()
        chosen.append(int((explained / (sizes + 1e-3 * sizes.max())).argmax()))
        along = left[:, chosen[-1]] / sizes[chosen[-1]]
        left = left - along[:, None] * (along @ left)
    rest, latents = principal(left, least=1e-6)
    assert rest.forward is not None
    forward = torch.cat([torch.linalg.pinv(centred[:, chosen]) @ centred, rest.forward])
    return Axes(origin, forward), torch.cat([centred[:, chosen], latents], 1), len(chosen)


def group_sizes(count: int, alone: int = 4) -> list[int]:
    """The first few latents have a kernel each, and the rest share them in growing groups."""
    sizes: list[int] = []
    while (left := count - sum(sizes)) > 0:
        sizes.append(min(left, 1 if len(sizes) < alone else 2 ** (len(sizes) - alone + 1)))
    return sizes
