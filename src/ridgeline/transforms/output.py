"""The output transform: a logarithm with a learned offset, of either sign."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The exponential is continued as a straight line this far beyond the runs, in units of their
# warped range. So the transform is one to one on all reals, and extrapolation cannot overflow.
_MARGIN = 0.5
_MAX_WARP_PARAMETER = 30.0


def _nonzero(bend: Tensor) -> Tensor:
    # At zero the formulae are 0/0; so small a warp is the identity to rounding error in practice.
    return torch.where(bend.abs() < 1e-7, bend + 2e-7, bend)


def warped_targets(unit: Tensor, bend: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Standardise u = log(1 + (eᵇ − 1) p) / b, for outputs p (..., n) scaled to [0, 1].

    The bend b (...) is the log of the ratio of the slopes at the two ends: 0 is the identity,
    and log(max y / min y) is log y. Returns the targets, the log Jacobian from p to them, and
    the mean and standard deviation of u.
    """
    bend = _nonzero(bend)[..., None]
    growth = torch.expm1(bend)
    logarithm = torch.log1p(growth * unit)
    spread, centre = torch.std_mean(logarithm / bend, dim=-1, keepdim=True)
    log_jacobian = (torch.log(growth / (bend * spread)) - logarithm).sum(-1)
    return (logarithm / bend - centre) / spread, log_jacobian, centre[..., 0], spread[..., 0]


def to_unit(y: Tensor) -> Tensor:
    """Outputs (n,) scaled to [0, 1]."""
    return (y - y.min()) / (y.max() - y.min())


def bend_limits(unit: Tensor) -> Tensor:
    """The largest negative and positive `bend`, in size (..., 2), for outputs (..., n) in [0, 1].

    The likelihood grows without bound as the logarithm's pole nears the extreme run, so the pole
    keeps its distance on the scale of the gap to the next run. An output with many runs at one
    extreme is clipped there and has no density, so it is not warped.
    """
    distance = torch.stack([1 - unit, unit], -2)
    gap = distance.masked_fill(distance == 0, 1).amin(-1)
    ties = (distance == 0).sum(-1).amax(-1, keepdim=True)
    return (3 - gap.log()).clamp_max(_MAX_WARP_PARAMETER) * (ties <= max(2, 0.02 * unit.shape[-1]))


@dataclass(frozen=True)
class Warp:
    """The transform of one output, fixed by its runs `y` (n,) and the warp parameter `bend`."""

    targets: Tensor
    bend: Tensor
    centre: Tensor
    spread: Tensor
    low: Tensor
    span: Tensor

    @classmethod
    def of(cls, y: Tensor, bend: Tensor) -> "Warp":
        targets, _, centre, spread = warped_targets(to_unit(y), bend)
        # A constant output gives 0/0 above, and decodes to its value because its span is zero.
        targets, centre, spread = targets.nan_to_num(), centre.nan_to_num(), spread.nan_to_num()
        return cls(targets, _nonzero(bend), centre, spread, y.min(), y.max() - y.min())

    def encode(self, y: Tensor) -> Tensor:
        """The inverse of `decode`, within the runs' range."""
        growth = torch.expm1(self.bend) * (y - self.low) / self.span
        return (growth.log1p() / self.bend - self.centre) / self.spread

    def decode(self, latent: Tensor) -> Tensor:
        """From the standardised, warped scale to the user's units."""
        warped = self.centre + self.spread * latent
        inside = warped.clamp(-_MARGIN, 1 + _MARGIN)
        curve = torch.expm1(self.bend * inside)
        beyond = self.bend * (curve + 1) * (warped - inside)
        return self.low + self.span * (curve + beyond) / torch.expm1(self.bend)
