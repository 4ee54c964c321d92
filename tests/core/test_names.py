import numpy as np
import pandas as pd
import pytest

import ridgeline as rl
from ridgeline.calibration.measurements import read_measurements
from ridgeline.core.arrays import Columns
from ridgeline.core.names import match_gradient_columns, match_noise_columns


@pytest.mark.parametrize("pattern", ["sd_{}", "{}_err", "sigma({})", "SD {} [mm]", "sd{}", "d{}"])
def test_noise_columns_match_by_name(pattern):
    outputs = ["v1", "v10", "v1_b"]
    columns = [pattern.format(name) for name in outputs]
    assert match_noise_columns(columns[::-1], outputs, outputs) == columns


def test_noise_columns_match_by_suffix_or_order_or_raise():
    assert match_noise_columns(["s2", "s1"], ["v1", "v2"], ["v1", "v2"]) == ["s1", "s2"]
    assert match_noise_columns(["p", "q"], ["v2", "v1"], ["v1", "v2"]) == ["p", "q"]
    with pytest.raises(rl.InputError, match="'v2'"):
        match_noise_columns(["sd_v1", "sd_w"], ["v1", "v2"], ["v1", "v2"])


@pytest.mark.parametrize(
    "pattern", ["d{y}/d{x}", "d{y}_d{x}", "d({y})/d({x})", "∂{y}/∂{x}", "grad_{x}_{y}", "d{y}d{x}"]
)
@pytest.mark.parametrize("inputs", [["a", "d", "aa"], ["x1", "x11", "x2"]])
def test_gradient_columns_match_by_name(pattern, inputs):
    outputs = ["lift", "Drag"]
    expected = [pattern.format(x=x, y=y) for y in outputs for x in inputs]
    shuffled = [expected[k] for k in (4, 2, 0, 5, 1, 3)]
    assert match_gradient_columns(shuffled, inputs, outputs) == expected


def test_gradient_columns_match_by_number_or_order_or_raise():
    columns = ["dlift01", "dlift02", "ddrag01", "ddrag02"]
    assert match_gradient_columns(columns, ["x02", "x01"], ["Drag", "Lift"]) == columns[::-1]
    assert match_gradient_columns(["p", "q"], ["a", "b"], ["y"]) == ["p", "q"]
    with pytest.raises(rl.InputError, match="dy/db"):
        match_gradient_columns(["dy/da", "dy/dc"], ["a", "b"], ["y"])


def test_gradient_frame_matches_by_name():
    x = rl.design({"a": (0, 1), "b": (0, 1)}, 12)
    gradients = pd.DataFrame({"dy/db": np.zeros(12), "dy/da": 1.0})
    model = rl.ActiveSubspace(active_dim=1).fit(x, x.a.rename("y"), gradients=gradients)
    np.testing.assert_allclose(abs(model.projection[:, 0]), [1, 0], atol=1e-9)


@pytest.mark.parametrize(
    "noise",
    [
        [2, 1],
        {"v1": 1, "v2": 2},
        pd.Series({"sd_v1": 1, "sd_v2": 2}),
        pd.DataFrame({"v1_sd": [1], "v2_sd": [2]}),
    ],
)
def test_noise_follows_its_measurement(noise):
    x = rl.design({"eps": (2, 4)}, 6)
    model = rl.LinearModel().fit(x, pd.DataFrame({"v1": x.eps, "v2": 2 * x.eps, "v3": -x.eps}))
    measured = pd.DataFrame({"V2": [6.0], "v1": [3.0]})
    data = read_measurements(model, Columns([], True), None, measured, None, None, noise)
    assert data.y[0, :2].tolist() == [3, 6] and data.noise[0, :2].tolist() == [1, 2]
