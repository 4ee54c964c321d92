import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch.distributions import Normal, Uniform

import ridgeline as rl
from ridgeline.core.domain import InputDomain

BASE = rl.design({"a": (1, 2), "b": (0, 1)}, 30)
RELATIONS = {
    "constant": lambda x: 0 * x.a + 2,
    "linear": lambda x: 5 - 2 * x.a,
    "rounded": lambda x: (x.a / 3).round(4),
    "monotone": lambda x: x.a**3,
    "sum": lambda x: 3 - x.a - x.b,
}


@pytest.fixture(scope="module", params=RELATIONS)
def case(request):
    relation = RELATIONS[request.param]
    x = BASE.assign(c=relation)
    return rl.ARDGP().fit(x, (x.a - 1.4) ** 2 + x.b), relation


def test_changed_dependent_input_raises_input_error(case):
    model, relation = case
    valid = pd.DataFrame({"a": [1.3, 2.05], "b": [0.5, 0.2]}).assign(c=relation)
    assert_allclose(model.predict(valid).mean, (valid.a - 1.4) ** 2 + valid.b, atol=0.05)
    changed = valid.assign(c=valid.c - 0.7)
    scatter = {"a": Uniform(1.2, 1.8), "b": 0.5, "c": Normal(float(valid.c[0]), 0.1)}
    for call in (
        lambda: model.predict(changed),
        lambda: model.estimate(changed),
        lambda: model.latent(changed),
        lambda: model.sample(2)(changed),
        lambda: rl.propagate(model, scatter, 100),
        lambda: rl.sensitivity(model, scatter, 16),
        lambda: rl.calibrate(model, changed[["b", "c"]], [0.5, 0.6], {"a": (1.1, 1.9)}),
    ):
        with pytest.raises(rl.InputError, match=r"'c' is .* in every run"):
            call()


def test_omitted_dependent_input_follows_its_relation(case):
    model, _ = case
    result = rl.propagate(model, {"a": Uniform(1.1, 1.7), "b": 0.5}, 4000)
    assert result.mean == pytest.approx(0.53, abs=0.005)
    assert rl.sensitivity(model, samples=64).total["c"] < 1e-12
    best = rl.optimize(model, None, count=1).x
    assert best.a[0] == pytest.approx(1.4, abs=0.06)
    assert model.estimate(rl.suggest(model, None, 2)).shape == (2,)


def test_bounds_of_a_dependent_input_hold_or_raise(case):
    model, relation = case
    ends = sorted(relation(pd.DataFrame({"a": [1.7, 1.9], "b": 0.1})))
    if ends[0] == ends[1]:
        with pytest.raises(rl.InputError, match="'c' is 2 in every run"):
            rl.optimize(model, {"c": (1, 3)})
    else:
        assert rl.optimize(model, {"c": ends}).x.c.between(ends[0] - 1e-4, ends[1] + 1e-4).all()


def test_curves_reject_a_changed_input_and_flag_extrapolation():
    x = BASE.assign(c=2.0)
    model = rl.CurveSurrogate().fit(x, np.outer(x.a + x.b, [1, 2, 3]))
    assert model.predict([[1.5, 0.5, 2], [2.5, 0.5, 2]]).outside.tolist() == [False, True]
    with pytest.raises(rl.InputError, match="'c' is 2 "):
        model.predict([[1.5, 0.5, 1]])


def test_scalar_prediction_flags_extrapolation(fitted):
    prediction = fitted.predict(np.r_[np.zeros((1, 8)), 9 * np.eye(8)[:1]])
    assert prediction.outside.tolist() == [False, True] and "1 outside" in repr(prediction)


def test_independent_inputs_are_never_tied():
    for seed in range(100):
        random = np.random.default_rng(seed)
        shape = random.choice([3, 4, 5, 8, 30]), random.choice([2, 3, 6, 40])
        x = torch.tensor(random.random(shape))
        assert not InputDomain.from_runs(x, []).ties, seed
    x = torch.tensor(np.r_[random.random((40, 3)), [[1e9, 1e9, 0.5]]])
    assert not InputDomain.from_runs(x, []).ties


def test_validation_accepts_an_input_that_only_the_held_out_run_varies():
    x = BASE.assign(c=np.eye(30)[0])
    assert rl.validate(rl.LinearModel(), x, x.a + x.b).nrmse < 0.01
