import numpy as np
import pytest

import ridgeline as rl


def zeros(*shape, dtype=float):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda _: rl.ARDGP().fit(zeros(8001, 2), zeros(8001)), "8,000"),
        (lambda _: rl.SubspaceGP().fit(zeros(10**5, 1001), zeros(10**5)), "100,000,000"),
        (lambda _: rl.SubspaceGP().fit(zeros(9, 2001), zeros(9)), "2,000"),
        (lambda _: rl.SubspaceGP().fit(zeros(9, 2), zeros(9, 1001)), "1,000"),
        (
            lambda _: rl.SubspaceGP().fit(zeros(1501, 1), zeros(1501), gradients=zeros(1501)),
            "1,500",
        ),
        (lambda _: rl.BayesianSubspaceGP().fit(zeros(1001, 2), zeros(1001)), "1,000"),
        (lambda _: rl.BayesianSubspaceGP().fit(zeros(9, 201), zeros(9)), "200"),
        (lambda _: rl.CurveSurrogate().fit(zeros(3001, 2), zeros(3001, 9)), "3,000"),
        (lambda _: rl.CurveSurrogate().fit(zeros(999, 2), zeros(999, 10**6)), "50,000,000"),
        (lambda _: rl.vector_fit(np.arange(1, 10), zeros(9, 65, 65, dtype=complex)), "64"),
        (lambda _: rl.vector_fit(np.arange(200_001), zeros(200_001, dtype=complex)), "200,000"),
        (lambda _: rl.design([(0, 1)] * 100, 10**7), "1,000,000"),
        (lambda model: model.latent(zeros(10_001, 8)), "10,000"),
        (lambda model: rl.propagate(model, [0.0] * 8, 10**9), "100,000,000"),
        (lambda model: rl.suggest(model, None, 201), "200"),
        (lambda model: rl.calibrate(model, zeros(2001, 7), zeros(2001), {0: (0, 1)}), "2,000"),
    ],
)
def test_a_size_past_its_limit_is_refused(fitted, call, limit):
    with pytest.raises(rl.InputError, match=limit):
        call(fitted)
