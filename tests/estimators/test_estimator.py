"""The estimator's conventions, and its behaviour on awkward data."""

import pickle
import warnings

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import ridgeline as rl


def assert_same_predictions(ours, theirs):
    assert np.abs((ours.mean - theirs.mean) / ours.std).max() < 0.1
    assert_allclose(ours.std, theirs.std, rtol=0.1)


def test_fit_is_invariant_to_units_order_and_redundant_rows_or_columns(ridge, fitted):
    (x, y), (new, _), random = ridge(100), ridge(50, seed=1), np.random.default_rng(0)
    columns, units = random.permutation(8), 10.0 ** np.linspace(-10, 10, 8)
    rows = np.r_[random.permutation(100), :20]

    def disguised(x):
        return np.c_[(x[:, columns] + 5) * units, np.full(len(x), 0.1)]

    model = rl.SubspaceGP().fit(disguised(x)[rows], 1e-15 * (y[rows] + 1e4))
    ours, theirs = fitted.predict(new), model.predict(disguised(new))
    assert np.abs((1e15 * theirs.mean - 1e4 - ours.mean) / ours.std).max() < 0.1
    assert_allclose(1e15 * theirs.std, ours.std, rtol=0.1)
    assert model.active_dim == 2 and not model.projection[-1].any()


def test_multiple_outputs_are_fitted_independently(ridge, fitted):
    (x, y), (new, _) = ridge(100), ridge(20, seed=1)
    gappy = np.where(np.arange(100) % 25 == 3, np.nan, x[:, 1] ** 3)
    outputs = pd.DataFrame({"a": y, "b": x[:, 0] + x[:, 1], "c": gappy, "d": 7.0})
    model = rl.SubspaceGP().fit(x, outputs)
    prediction = model.predict(new)
    assert model.active_dim == [2, 1, 1, 0]
    assert [z.shape for z in model.transform(new)] == [(20, 2), (20, 1), (20, 1), (20, 0)]
    assert model.summary["c"].failed_runs == [3, 28, 53, 78]
    assert model.summary["d"].status == "constant"
    assert_same_predictions(model.output("a").predict(new), fitted.predict(new))
    expected = np.c_[new[:, 0] + new[:, 1], new[:, 1] ** 3, np.full(20, 7.0)]
    assert_allclose(prediction.mean[:, 1:], expected, atol=0.02)
    assert not prediction.std[:, 3].any()
    assert (
        model.sample(3)(new).shape
        == (3, 20, 4)
        == model.decode(model.latent(new).sample((3,))).shape
    )


def test_columns_are_matched_by_name(ridge):
    x, y = ridge(30)
    frame = pd.DataFrame(x, columns=list("abcdefgh"))
    model = rl.SubspaceGP().fit(frame, y)
    shuffled = frame[list("hgfedcba")].assign(note="text")
    assert_array_equal(model.predict(shuffled).mean, model.predict(x).mean)
    with pytest.raises(ValueError, match=r"lacks.*'c'"):
        model.predict(frame.drop(columns="c"))


def test_transform_projects_the_standardised_inputs(ridge, fitted):
    x, _ = ridge(100)
    assert_allclose(fitted.transform(x), (x - x.mean(0)) / x.std(0) @ fitted.projection)


def test_tensor_inputs_return_tensors_with_correct_gradients(fitted, draw):
    def outputs(x):
        prediction = fitted.predict(x)
        return (
            prediction.mean,
            prediction.std,
            prediction.interval()[1],
            fitted.latent(x).scale_tril,
        )

    assert torch.autograd.gradcheck(outputs, draw(2, 8).requires_grad_(), eps=1e-4, atol=1e-3)
    assert not fitted.predict(draw(2, 8).float()).mean.requires_grad


def test_results_are_independent_of_chunking(ridge, fitted):
    x, _ = ridge(12_000, seed=1)
    whole, last = fitted.predict(x), fitted.predict(x[-3:])
    assert_allclose([whole.mean[-3:], whole.std[-3:]], [last.mean, last.std], rtol=1e-6)
    assert fitted.predict(x[:0]).mean.shape == (0,)


def test_intervals_widen_far_from_the_runs(ridge, fitted):
    x, _ = ridge(50, seed=1)
    near, far, remote = (np.median(fitted.predict(scale * x).std) for scale in (1, 5, 1e6))
    assert 5 * near < far < remote < np.inf


def test_function_samples_match_posterior_moments(ridge, fitted):
    x, _ = ridge(6, seed=1)
    x = np.r_[x, x[:1] + 0.05]
    functions, latent = fitted.sample(4000, seed=1), fitted.latent(x)
    values = functions(x)
    assert_allclose(functions(x[::-1][:3]), values[:, ::-1][:, :3], atol=1e-6)
    assert_array_equal(fitted.sample(4000, seed=1)(x), values)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exact = fitted.decode(latent.sample((20_000,))).cpu().numpy()
    assert np.abs((values.mean(0) - exact.mean(0)) / exact.std(0)).max() < 0.08
    assert_allclose(values.std(0), exact.std(0), rtol=0.06)
    assert_allclose(np.corrcoef(values.T), np.corrcoef(exact.T), atol=0.1)


def test_estimator_supports_clone_score_and_pickle(ridge, fitted):
    assert fitted.active_dim == 2 and clone(fitted).active_dim is None
    assert clone(fitted).set_params(active_dim=3).get_params()["active_dim"] == 3
    x, y = ridge(120)
    assert cross_val_score(rl.SubspaceGP(), x, y, cv=2).min() > 0.9
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(x).std, fitted.predict(x).std)


def test_a_given_dimension_and_kernel_are_used(ridge):
    kernel = gpytorch.kernels.MaternKernel(ard_num_dims=2)
    model, (x, y) = rl.SubspaceGP(kernel=kernel).fit(*ridge(100)), ridge(200, seed=1)
    assert model.projection.shape == (8, 2) and model.score(x, y) > 0.98
    kinds = {type(part) for member in model.modules for part in member.modules()}
    assert {gpytorch.kernels.MaternKernel, rl.ProjectedKernel} <= kinds
    assert kernel.raw_lengthscale.requires_grad and not kernel.raw_lengthscale.any()
    assert rl.SubspaceGP(active_dim=3).fit(x[:40], y[:40]).transform(x).shape == (200, 3)


def test_fit_is_deterministic_and_preserves_global_state(ridge, fitted):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, torch.get_default_dtype(), torch.get_num_threads(), warnings.filters[:]

    (x, y), before = ridge(100), state()
    with torch.inference_mode():
        model = rl.SubspaceGP().fit(x, y)
    model.sample(2)(x)
    assert state() == before
    assert_allclose(model.predict(x).mean, fitted.predict(x).mean, rtol=1e-9)


def test_no_tensor_is_allocated_on_the_default_device(ridge, tmp_path):
    x, y = ridge(30)
    with torch.device("meta"):
        model = rl.SubspaceGP(device="cpu").fit(x, y)
        loaded = rl.load(model.save(tmp_path / "model"), device="cpu")
        results = loaded.predict(x).std, loaded.sample(2)(x), loaded.latent(x).mean.numpy()
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("runs", [3, 5])
def test_small_sample_gives_wide_intervals(ridge, runs):
    model, (x, y) = rl.SubspaceGP().fit(*ridge(runs)), ridge(200, seed=1)
    low, high = model.predict(x).interval()
    assert np.mean((low <= y) & (y <= high)) > 0.8


GOOD = np.random.default_rng(0).random((6, 2))


@pytest.mark.parametrize(
    ("settings", "x", "y", "message"),
    [
        ({}, GOOD, GOOD[:5, 0], "6 rows but y has 5"),
        ({}, np.where(GOOD[4, 1] == GOOD, np.nan, GOOD), GOOD[:, 0], "row 4, column 1 is NaN"),
        ({}, pd.DataFrame({"a": [1, 2, "big"]}), [1, 2, 3], "row 2, column 'a': 'big'"),
        ({}, GOOD, GOOD[:, 0] * 1j, "not a real number"),
        ({}, GOOD, np.full(6, np.nan), "at 0 distinct inputs"),
        ({}, np.ones((6, 2)), GOOD[:, 0], "at 1 distinct inputs"),
        ({}, np.zeros((2 * 10**6, 1)), np.zeros(2 * 10**6), "limit is 1,000,000"),
        ({"active_dim": 3}, GOOD, GOOD[:, 0], "at most 2"),
        ({"active_dim": 0}, GOOD, GOOD[:, 0], "whole number"),
        ({"device": "cuda:99"}, GOOD, GOOD[:, 0], "no such GPU"),
        ({"kernel": "matern"}, GOOD, GOOD[:, 0], "GPyTorch kernel"),
        ({"seed": "one"}, GOOD, GOOD[:, 0], "seed"),
    ],
)
def test_invalid_data_raises_input_error(settings, x, y, message):
    with pytest.raises(rl.InputError, match=message):
        rl.SubspaceGP(**settings).fit(x, y)


def test_unfitted_model_raises():
    with pytest.raises(ValueError, match="not fitted"):
        rl.SubspaceGP().predict(GOOD)
