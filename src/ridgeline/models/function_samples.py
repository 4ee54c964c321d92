"""Posterior samples as functions, which can be evaluated anywhere and in any order."""

import torch
from torch import Tensor

from ridgeline.core.randomness import resample, sample_standard_normal
from ridgeline.models.refinement import Evaluation, GaussianProcess

_MIN_ANCHORS, _MAX_ANCHORS, _FOURIER_FEATURE_COUNT = 256, 1024, 256


class FunctionSamples[E: Evaluation]:
    """`count` functions drawn from an ensemble's posterior, for any link kernel.

    Each is drawn exactly at anchors spread like the runs, and follows its conditional mean
    between them. The variance that the anchors leave is filled by a random field of unit variance
    that decorrelates over half their spacing. So the distribution at every point is exact, and
    only correlations that the anchors do not carry are approximate.
    """

    def __init__(self, blend: GaussianProcess[E], count: int, generator: torch.Generator) -> None:
        x = blend.x
        anchors = resample(x, min(max(4 * len(x), _MIN_ANCHORS), _MAX_ANCHORS), generator)
        anchors = anchors + 0.15 * sample_standard_normal(generator, x, *anchors.shape)
        self._blend, self._anchors = blend, blend.at(anchors)
        values, vectors = torch.linalg.eigh(blend.covariance(self._anchors, self._anchors))
        # A small jitter at the anchors dominates the covariance's rounding error.
        floor = 1e-6 * values[-1] + 10 * values[0].abs() + 1e-300
        self._whitening = vectors / (values.abs() + floor).sqrt()
        self._anchor_scores = vectors.mT @ sample_standard_normal(generator, x, len(anchors), count)
        spacing = torch.cdist(anchors, anchors).topk(2, largest=False).values[:, 1].median()
        self._frequencies = (
            sample_standard_normal(generator, x, x.shape[1], _FOURIER_FEATURE_COUNT) * 2 / spacing
        )
        self._amplitudes = (
            sample_standard_normal(generator, x, 2 * _FOURIER_FEATURE_COUNT, count)
            / _FOURIER_FEATURE_COUNT**0.5
        )

    def __call__(self, points: Tensor) -> Tensor:
        """Latent values (n, count) at standardised points (n, D)."""
        evaluation = self._blend.at(points)
        features = self._blend.covariance(evaluation, self._anchors) @ self._whitening
        remaining_std = (
            (self._blend.variance(evaluation) - features.square().sum(1)).clamp_min(1e-300).sqrt()
        )
        phases = points @ self._frequencies
        field = torch.cat([phases.cos(), phases.sin()], 1) @ self._amplitudes
        return (
            evaluation.mean[:, None]
            + features @ self._anchor_scores
            + remaining_std[:, None] * field
        )
