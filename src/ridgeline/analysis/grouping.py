"""Groups of runs whose inputs are the same, or nearly so."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph", "scipy.spatial"]

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

# A group's members are within `_MAX_RADIUS` of each input's range of one another, and every other
# run is `_ISOLATION` times further away. Without that, a dense part of a design would be one group.
_MAX_RADIUS, _ISOLATION, _SCALE_COUNT, _NEIGHBOUR_COUNT = 0.02, 4, 30, 16


def group_repeated_rows(x: np.ndarray) -> np.ndarray:
    """Label the rows of `x` `(n, D)` from 0, with one label for repeats and near repeats."""
    points, labels = np.unique(x, axis=0, return_inverse=True)
    if (count := len(points)) < 3:
        return labels.ravel()
    ranges = np.ptp(points, axis=0)
    points = ((points - points.min(0))[:, ranges > 0]) / ranges[ranges > 0]
    radius = min(_MAX_RADIUS, 0.2 * count ** (-1 / points.shape[1]))
    distances, neighbours = KDTree(points).query(
        points, min(count, _NEIGHBOUR_COUNT), p=np.inf, distance_upper_bound=_ISOLATION * radius
    )

    def find_components(max_distance: float) -> np.ndarray:
        rows, columns = np.nonzero(distances < max_distance)
        edges = np.ones(len(rows)), (rows, neighbours[rows, columns])
        return connected_components(coo_array(edges, shape=(count, count)), directed=False)[1]

    groups, is_grouped = np.arange(count), np.zeros(count, bool)
    for scale in radius * 2.0 ** -np.arange(_SCALE_COUNT):
        if not (distances[:, 1] < scale).any():
            break
        inner, outer = find_components(scale), find_components(_ISOLATION * scale)
        is_new = ~is_grouped & (np.bincount(inner)[inner] == np.bincount(outer)[outer])
        groups[is_new] = np.unique(inner, return_index=True)[1][inner][is_new]
        is_grouped |= is_new
    return np.unique(groups, return_inverse=True)[1][labels.ravel()]
