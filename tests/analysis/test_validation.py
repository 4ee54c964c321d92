import numpy as np
import pytest

import ridgeline as rl


def test_held_out_run_is_excluded_from_its_fit(ridge):
    x, y = ridge(60)
    y[7] = np.nan
    model = rl.SubspaceGP()
    result = rl.validate(model, x, y, test_fraction=0.25)
    tested = result.runs["row"].to_numpy()
    refit = rl.SubspaceGP().fit(np.delete(x, tested, 0), np.delete(y, tested)).predict(x[tested])
    low, high = refit.interval(0.95)
    assert len(tested) == 15 and 7 not in tested and model.active_dim is None
    assert result.nrmse == pytest.approx(
        np.mean((refit.mean - y[tested]) ** 2) ** 0.5 / np.nanstd(y)
    )
    assert result.coverage_95 == np.mean((low <= y[tested]) & (y[tested] <= high))


def test_folds_test_every_run_once_and_beat_the_linear_model(ridge):
    result = rl.validate(rl.SubspaceGP(), *ridge(120), folds=3)
    assert result.runs["row"].tolist() == list(range(120))
    assert result.nrmse < 0.15 and 0.5 < result.linear_nrmse < 1 and result.coverage_95 > 0.88


def test_repeated_runs_cannot_make_noise_look_predictable():
    table = np.tile(np.random.default_rng(0).normal(size=(30, 13)), (3, 1))
    assert rl.validate(rl.SubspaceGP(), table[:, 1:], table[:, 0], folds=3).nrmse > 0.9


@pytest.mark.parametrize(
    "options",
    [{"folds": 1}, {"folds": 99}, {"test_fraction": 1.5}, {"folds": 2, "test_fraction": 0.2}],
)
def test_invalid_splits_raise_input_error(ridge, options):
    with pytest.raises(rl.InputError, match=next(iter(options))):
        rl.validate(rl.SubspaceGP(), *ridge(20), **options)
