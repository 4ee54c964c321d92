from itertools import product

import numpy as np
import pytest

import ridgeline as rl
from ridgeline.analysis.grouping import group_repeated_rows


@pytest.mark.parametrize("input_count", [3, 30])
@pytest.mark.parametrize("jitter", [0, 1e-12, 1e-6, 1e-3, 3e-3])
@pytest.mark.parametrize("copies", [2, 7])
def test_near_repeats_share_a_group(input_count, jitter, copies):
    random = np.random.default_rng(0)
    x = np.tile(random.random((40, input_count)), (copies, 1))
    groups = group_repeated_rows(1e5 * (x + jitter * random.uniform(-1, 1, x.shape)))
    assert (groups.reshape(copies, 40) == groups[:40]).all() and groups.max() >= 38


def test_dense_and_skewed_designs_stay_apart():
    grid = np.array([*product(range(5), repeat=3)], float)
    for x in (grid, np.linspace(0, 1, 500)[:, None], np.geomspace(1, 1e8, 80)[:, None]):
        assert np.bincount(group_repeated_rows(x)).max() == 1


def test_rounded_repeats_do_not_validate_noise():
    random = np.random.default_rng(0)
    x, y = random.random((25, 3)), random.normal(size=25)
    assert rl.validate(rl.ARDGP(), np.r_[x, x.round(4)], np.r_[y, y], folds=3).nrmse > 0.8
