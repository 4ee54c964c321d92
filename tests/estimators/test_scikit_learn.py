import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, StackingRegressor, VotingRegressor
from sklearn.linear_model import BayesianRidge, LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import ridgeline as rl

X, NEW = np.split(np.random.default_rng(0).uniform(-1, 1, (42, 3)), [30])
WORDING = "the error is raised, in ridgeline's own words"
INAPPLICABLE = {
    "check_fit1d": "a vector is one input",
    "check_dtype_object": "bad input raises a ValueError, and not a TypeError",
    "check_n_features_in_after_fitting": WORDING,
    "check_complex_data": WORDING,
    "check_estimators_empty_data_messages": WORDING,
    "check_fit2d_1sample": WORDING,
    "check_fit2d_predict1d": WORDING,
}


def compute_truth(x):
    return 3 + np.sin(x[..., 0]) + x[..., 1]


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [rl.LinearModel(), rl.ARDGP()], expected_failed_checks=lambda _: INAPPLICABLE
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        TransformedTargetRegressor(rl.ARDGP(), func=np.log, inverse_func=np.exp),
        TransformedTargetRegressor(rl.SubspaceGP(), transformer=StandardScaler()),
        BaggingRegressor(rl.ARDGP(), 2, random_state=0),
        VotingRegressor([("a", rl.ARDGP()), ("b", rl.SubspaceGP())]),
        StackingRegressor([("a", rl.ARDGP())], cv=2),
        GridSearchCV(rl.ARDGP(), {"active_dim": [1, 2]}, cv=2),
        make_pipeline(
            rl.SubspaceGP(active_dim=2),
            rl.ARDGP(),
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_meta_estimators(estimator):
    assert estimator.fit(X, compute_truth(X)).score(NEW, compute_truth(NEW)) > 0.98


def test_multi_output_and_cross_validated_predictions():
    y = np.c_[compute_truth(X), X[:, 2]]
    assert_allclose(MultiOutputRegressor(rl.ARDGP()).fit(X, y).predict(X), y, atol=0.01)
    assert_allclose(cross_val_predict(rl.ARDGP(), X, y, cv=3), y, atol=0.1)


@pytest.mark.parametrize("kind", ["scalar", "outputs", "spectrum"])
def test_batch_dimensions_and_return_std(kind):
    hz, truth = np.linspace(1, 2, 9), compute_truth(X)
    if kind == "spectrum":
        model = rl.SpatialTemporalGP().fit(X, np.exp(-2j * np.outer(truth, hz)), hz)
    else:
        model = rl.ARDGP().fit(X, truth if kind == "scalar" else np.c_[truth, X[:, 2]])
    expected, actual = model.predict(NEW), model.predict(NEW.reshape(2, 3, 2, 3))
    assert actual.shape[:3] == actual.outside.shape == (2, 3, 2)
    assert_array_equal(model.predict(NEW, return_std=True), (expected.mean, expected.std))
    assert torch.is_tensor(model.estimate(torch.tensor(NEW).view(4, 3, 3)))
    if kind == "spectrum":
        expected, actual = expected.phase, actual.phase
    assert_allclose(np.reshape(actual.interval(), (2, *expected.shape)), expected.interval())


def test_validate_takes_any_regressor():
    y = X @ [1, 2, 3] + 0.1 * np.random.default_rng(1).normal(size=30)
    own, bayesian, plain = (
        rl.validate(model, X, y)
        for model in (
            rl.LinearModel(),
            make_pipeline(StandardScaler(), BayesianRidge()),
            LinearRegression(),
        )
    )
    assert bayesian.nrmse == pytest.approx(bayesian.linear_nrmse, rel=0.01)
    assert own.nrmse == pytest.approx(plain.nrmse, rel=0.02)
    assert 0.8 < bayesian.coverage_95 <= 1 and np.isnan(plain.coverage_95)
