import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import ridgeline as rl

X = np.random.default_rng(0).normal(size=(9, 3))


def test_runs_are_cached_by_settings_and_inputs(tmp_path):
    first = rl.simulate(rl.Quadratic(3, 1), X[:6], gradients=True)
    again = rl.simulate(rl.Quadratic(3, 1), X, gradients=True)
    assert (first.cached, again.cached) == (0, 6)
    np.testing.assert_allclose(again.gradients, rl.Quadratic(3, 1).value_and_gradient(X)[1])
    assert rl.simulate(rl.Quadratic(3, 1, seed=1), X, gradients=True).cached == 0
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-5])
    mended = rl.simulate(rl.Quadratic(3, 1), X, gradients=True)
    assert mended.cached == 0
    pd.testing.assert_frame_equal(mended.y, again.y)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_simulation_error_reports_cause_and_finished_runs(batch_size):
    broken = [True]

    def simulator(x):
        if broken and (x == X[2]).all(1).any():
            raise RuntimeError("mesh did not converge")
        return {"lift": np.where(x[:, 0] == X[7, 0], np.nan if broken else 1, x.sum(1))}

    with pytest.raises(rl.SimulationError, match=r"rows 2, 7.*mesh did not converge") as caught:
        rl.simulate(simulator, X, cache="v1", batch_size=batch_size)
    assert caught.value.finished.y["lift"].count() == 7
    broken.clear()
    assert rl.simulate(simulator, X, cache="v1").cached == 7
    assert rl.simulate(simulator, X).cached == 0


def test_repeats_of_a_noisy_simulator_stay_distinct():
    random = np.random.default_rng(0)
    runs = rl.simulate(lambda x: random.normal(size=len(x)), X[[0, 0, 0]], cache="noisy")
    assert runs.y["y"].nunique() == 3


def test_parallel_jobs_share_the_cache():
    def job(first):
        return rl.simulate(rl.Quadratic(3, 1), X[first:], batch_size=1).y.to_numpy()[:, 0]

    with ThreadPoolExecutor(4) as pool:
        for first, y in enumerate(pool.map(job, range(4))):
            np.testing.assert_allclose(y, rl.Quadratic(3, 1)(X[first:]))
    assert rl.simulate(rl.Quadratic(3, 1), X).cached == len(X)


@pytest.mark.parametrize("changed", ["helper_module.py", "mesh.txt"])
def test_cache_detects_a_changed_helper_module_or_named_file(tmp_path, monkeypatch, changed):
    (tmp_path / "helper_module.py").write_text("def double(x): return 2 * x\n")
    (tmp_path / "solver_module.py").write_text(
        "from helper_module import double\ndef solve(x, mesh): return double(x[:, 0])\n"
    )
    (tmp_path / "mesh.txt").write_text("coarse")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("helper_module", "solver_module"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    solve = partial(import_module("solver_module").solve, mesh=str(tmp_path / "mesh.txt"))
    counts = [rl.simulate(solve, [[1.0]], cache="same").cached for _ in range(2)]
    (tmp_path / changed).write_text("# edited")
    assert [*counts, rl.simulate(solve, [[1.0]], cache="same").cached] == [0, 1, 0]
