"""A fit's parameters as one real vector, and their covariance."""

import torch
from torch import Tensor

from ridgeline.core.errors import InputError
from ridgeline.rational.model import Rational, packed, packed_slopes

MAX_ENTRIES = 2**27


def _get_polynomial_terms(model: Rational, powers: tuple[int, ...]) -> list[Tensor]:
    return [(model.constant, model.proportional)[power] for power in powers]


def parameters(model: Rational, real: bool, powers: tuple[int, ...]) -> Tensor:
    """(B, M): poles, residues, the constant and proportional terms if fitted, and port delays."""
    if real:
        parts = [packed(part, model.poles) for part in (model.poles, model.residues)]
        parts += [term.real for term in _get_polynomial_terms(model, powers)]
    else:
        parts = [
            *map(
                torch.view_as_real,
                (model.poles, model.residues, *_get_polynomial_terms(model, powers)),
            )
        ]
    return torch.cat([part.flatten(1) for part in (*parts, model.port_delay)], 1)


def _compute_jacobian(
    model: Rational, omega: Tensor, real: bool, powers: tuple[int, ...]
) -> Tensor:
    """Of the response in those parameters, (B, M, F, P·P)."""
    (count, _, ports, _), s = model.residues.shape, 1j * omega[:, None]
    fractions = model.fractions(omega).mT[..., None]
    identity = torch.eye(ports**2, dtype=omega.dtype, device=omega.device)[:, None]
    by_pole = fractions**2 * model.residues.flatten(2)[:, :, None]
    blocks = [by_pole, fractions[:, :, None] * identity]
    if real:
        blocks = [packed_slopes(part, model.poles) for part in blocks]
    blocks += [(s**power * identity).expand(count, -1, -1, -1) for power in powers]
    blocks = [part.flatten(1, -3) for part in blocks]
    if not real:
        blocks = [torch.stack([part, 1j * part], 2).flatten(1, 2) for part in blocks]
    port = torch.eye(ports, dtype=omega.dtype, device=omega.device)
    incidence = (port[:, :, None] + port[:, None]).flatten(1)[:, None]
    free = (model.port_delay > 0)[..., None, None]
    blocks.append(-s * incidence * free * model.undelayed(omega).flatten(2)[:, None])
    return torch.cat(blocks, 1) * model.turns(omega).flatten(2)[:, None]


def covariance(
    model: Rational, omega: Tensor, weights: Tensor, real: bool, powers: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """(JᵀJ)⁻¹, shape (B, M, M), for `weights` (B, F, P, P), and the spare degrees of freedom."""
    size, samples = parameters(model, real, powers).shape[1], weights[0].numel()
    if size * max(2 * samples, len(weights) * size) > MAX_ENTRIES:
        raise InputError(
            f"The covariance of {len(weights):,} × {size:,} parameters is too large. Take fewer "
            "members at a time, or fewer ports."
        )
    step, inverses, ranks = max(1, 2**20 // (size * samples)), [], []
    for first in range(0, len(weights), step):
        block = slice(first, first + step)
        jacobian = _compute_jacobian(model.at(block), omega, real, powers) * weights[
            block, None
        ].flatten(3)
        rows = torch.view_as_real(jacobian).flatten(2).nan_to_num(0)
        scale = rows.norm(dim=-1, keepdim=True).reciprocal().nan_to_num(posinf=0)
        triangle = torch.linalg.qr((rows * scale).mT, mode="r").R
        _, values, vectors = torch.linalg.svd(triangle, full_matrices=False)
        is_significant = values > 1e-13 * values[:, :1]
        root = scale * vectors.mT * torch.where(is_significant, 1 / values, 0)[:, None]
        inverses.append(root @ root.mT)
        ranks.append(is_significant.sum(-1))
    return torch.cat(inverses), 2 * (weights > 0).sum((1, 2, 3)) - torch.cat(ranks)
