import numpy as np
import pytest
import threadpoolctl
import torch

import ridgeline as rl
from ridgeline.core.threads import limit_threads


def get_thread_counts():
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return {torch.get_num_threads(), *(pool["num_threads"] for pool in pools)}


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with threadpoolctl.threadpool_limits(2, "blas"):
        yield
    torch.set_num_threads(before)


def test_small_problems_use_one_thread_and_restore_the_settings(ridge):
    seen, (x, y) = set(), ridge(20)

    def record(progress):
        seen.update(get_thread_counts())

    model = rl.ARDGP().fit(x, y, callback=record)
    rl.propagate(model, x, callback=record)
    rl.CurveSurrogate().fit(x, np.outer(y, [1, 2, 3]), callback=record)
    with pytest.raises(rl.InputError):
        rl.ARDGP().fit(x, np.r_[y[1:], -9999])
    assert seen == {1} and get_thread_counts() == {2}


def test_large_problems_keep_the_callers_threads():
    with limit_threads(5000):
        assert get_thread_counts() == {2}
