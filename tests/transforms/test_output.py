import pytest
import torch
from torch.testing import assert_close

from ridgeline.core.prediction import moments
from ridgeline.transforms.output import Warp, to_unit, warped_targets


@pytest.mark.parametrize("bend", [-6.0, -1e-9, 0.0, 0.3, 9.0])
def test_decode_inverts_the_warp_and_is_monotonic(draw, bend):
    y = draw(30)
    warp = Warp.of(y, y.new_tensor(bend))
    assert_close(warp.decode(warp.targets), y)
    far = warp.decode(torch.linspace(-1e4, 1e4, 999).to(y))
    assert far.isfinite().all() and (far.diff() > 0).all()


def test_warp_family_includes_the_logarithm(draw):
    y = draw(30).exp()
    targets, log_jacobian, *_ = warped_targets(to_unit(y), (y.max() / y.min()).log())
    spread, centre = torch.std_mean(y.log())
    assert_close(targets, (y.log() - centre) / spread)
    assert_close(log_jacobian, ((y.max() - y.min()) / (y * spread)).log().sum())


def test_moments_match_the_lognormal(draw):
    mean, std = draw(5), draw(5).sigmoid()
    exact = torch.distributions.LogNormal(mean, std)
    assert_close(moments(torch.exp, mean, std), (exact.mean, exact.stddev))
