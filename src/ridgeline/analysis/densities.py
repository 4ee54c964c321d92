"""Kernel density estimates of many samples, by smoothing their histogram."""

__lazy_modules__ = ["scipy.ndimage"]

import numpy as np
import scipy.ndimage

# Excluded at each end, so that a heavy tail does not stretch the grid.
_TAIL_FRACTION = 1e-4


def smoothed_histogram(samples: np.ndarray, points: int) -> tuple[np.ndarray, ...]:
    """A grid for each column of `samples` (n, k), k = 1 or 2, and then the density on them.

    The bandwidth is Scott's, narrowed where the two columns lie near a line.
    """
    count, size = samples.shape
    low, lower, upper, high = np.quantile(
        samples, [_TAIL_FRACTION, 0.25, 0.75, 1 - _TAIL_FRACTION], axis=0
    )
    scale = samples.std(0)
    scale = np.where(upper > lower, np.minimum(scale, (upper - lower) / 1.349), scale)
    is_varying = scale > 1e-12 * np.abs(high)
    bandwidth = np.where(
        is_varying, scale * count ** (-1 / (size + 4)), 1e-9 * np.abs(high) + 1e-100
    )
    if size == 2 and is_varying.all():
        bandwidth = bandwidth * max(1 - np.corrcoef(samples.T)[0, 1] ** 2, 1e-4) ** 0.5
    edges = np.linspace(low - 3 * bandwidth, high + 3 * bandwidth, points + 1).T
    steps = edges[:, 1] - edges[:, 0]
    density = np.histogramdd(samples, list(edges))[0] / (count * steps.prod())
    density = scipy.ndimage.gaussian_filter(density, bandwidth / steps, mode="constant")
    return *(edges[:, :-1] + steps[:, None] / 2), density
