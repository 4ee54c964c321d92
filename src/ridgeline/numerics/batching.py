"""Factorisations of many small matrices, where PyTorch's own take them one at a time."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_EIGENPROBLEMS_PER_THREAD = 500


def gram_schmidt(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows Q and upper triangles R with rows = RᵀQ. Each is projected twice."""
    size = rows.shape[-2]
    found = rows.flatten(0, -3).clone(memory_format=torch.contiguous_format)
    lower = found.new_zeros(len(found), size, size)
    for k in range(size):
        row, earlier = found[:, k : k + 1], found[:, :k]
        for _ in range(2 if k else 0):
            along = row @ earlier.mT
            row -= along @ earlier
            lower[:, k : k + 1, :k] += along
        norm = torch.linalg.vector_norm(row, dim=-1, keepdim=True)
        row /= norm.clamp_min(1e-300)
        lower[:, k, k] = norm[:, 0, 0]
    return found.view(rows.shape), lower.mT.unflatten(0, rows.shape[:-2])


def factor_rows(rows: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """The same as `gram_schmidt`, by the faster way. With mode "r", Q may be empty."""
    many = rows.shape[:-2].numel() > 2 * rows.shape[-2]
    if many and not rows.is_cpu and not rows.requires_grad:
        return gram_schmidt(rows)
    orthonormal, triangle = torch.linalg.qr(rows.mT, mode=mode)
    return orthonormal.mT if mode == "reduced" else orthonormal, triangle


def eigenvalues(matrices: Tensor) -> Tensor:
    """Of general matrices (B, n, n), on the host's threads: LAPACK is faster than any GPU's."""
    threads = min(torch.get_num_threads(), len(matrices) // _EIGENPROBLEMS_PER_THREAD)
    if threads < 2:
        return torch.linalg.eigvals(matrices.cpu()).to(matrices.device)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(torch.linalg.eigvals, matrices.cpu().chunk(threads))
        return torch.cat(list(parts)).to(matrices.device)
