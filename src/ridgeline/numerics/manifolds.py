"""geoopt, which must be imported from here, and orthonormal matrices."""

from unittest.mock import patch

import torch
from torch import Tensor

# geoopt 0.5.1 decorates its functions with TorchScript, which PyTorch 2.16 no longer has. They run
# without it. The patch can go once a release of geoopt imports by itself.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    import geoopt as geoopt


def orthonormalise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Q and R with a non-negative diagonal; so a Gaussian matrix gives a uniformly random Q."""
    q, r = torch.linalg.qr(matrix)
    signs = torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1, 1)
    return q * signs[..., None, :], r * signs[..., :, None]
