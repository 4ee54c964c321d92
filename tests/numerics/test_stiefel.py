import torch

from ridgeline.numerics.manifolds import orthonormalise
from ridgeline.numerics.stiefel import cayley_curve, ego_line_search


def test_low_rank_curve_matches_dense_cayley_transform(draw):
    point, gradient, length = orthonormalise(draw(4, 9, 3))[0], draw(4, 9, 3), draw(4).abs()
    skew = gradient @ point.mT - point @ gradient.mT
    speed = (skew @ point).norm(dim=(1, 2))
    half, identity = (length / speed / 2)[:, None, None] * skew, torch.eye(9).to(point)
    expected = torch.linalg.solve(identity - half, (identity + half) @ point)
    torch.testing.assert_close(cayley_curve(point, gradient)(length), expected)


def test_line_search_approaches_each_maximum_despite_failures(draw):
    peaks = 0.1 * torch.exp(0.7 * draw(8))

    def gain(length):
        return torch.where(length > 4 * peaks, torch.nan, 1 - (length / peaks - 1) ** 2)

    _, gains = ego_line_search(gain, torch.full_like(peaks, 0.1))
    assert gains.min() > 0.7 and gains.mean() > 0.9
