import numpy as np
import pytest
import scipy.stats
from torch.distributions import Normal

import ridgeline as rl


@pytest.mark.parametrize("method", ["lhs", "sobol"])
def test_each_stratum_of_each_input_has_one_run(method):
    space = {"width": (2, 6), "angle": Normal(10, 2), "gap": 0.5, "same": (1, 1)}
    runs = rl.design(space, 64, method=method)
    for levels in ((runs["width"] - 2) / 4, scipy.stats.norm(10, 2).cdf(runs["angle"])):
        assert sorted((64 * levels).astype(int)) == list(range(64))
    assert (runs[["gap", "same"]] == [0.5, 1]).all(axis=None)
    assert runs.equals(rl.design(space, 64, method=method))
    assert not runs.equals(rl.design(space, 64, method=method, seed=1))


@pytest.mark.parametrize("method", ["lhs", "sobol"])
def test_design_has_the_requested_correlations(method):
    runs = rl.design(rl.Inputs([Normal(0, 1)] * 4, {(0, 2): -0.7}), 256, method=method)
    expected = np.eye(4)
    expected[0, 2] = expected[2, 0] = -0.7
    np.testing.assert_allclose(np.corrcoef(runs.T), expected, atol=0.04)


def test_longer_sobol_design_keeps_its_prefix():
    bounds = np.array([[0, 1]] * 30)
    short, long = (rl.design(bounds, count, method="sobol") for count in (10, 50))
    np.testing.assert_array_equal(short, long[:10])
    assert rl.design(bounds, 1).shape == (1, 30)


@pytest.mark.parametrize(
    ("space", "count", "message"),
    [([(1, 0)], 5, "bounds of 'x0'"), ([(0, 1)], 0, "count is 0"), ([], 5, "bounds")],
)
def test_invalid_arguments_raise_input_error(space, count, message):
    with pytest.raises(rl.InputError, match=message):
        rl.design(space, count)
