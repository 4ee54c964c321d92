"""Each study at a small size."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ridgeline as rl

SMALL = ["out=out", "study.n_train=50", "study.n_test=50", "compare.talk.rounds=10"]


def read_metrics(directory="out"):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_synthetic_quadratic(launch):
    grids = ["study.true_dims=1", "study.bic_dims=1", "study.noise_variances=0", "study.sizes=40"]
    launch("experiment=synthetic_quadratic", *SMALL, *grids, "simulator.input_dim=4")
    actual = read_metrics()
    assert actual["test_nrmse"] < 0.3 and actual["subspace_distance/true_1/classic_d1"] < 0.1
    assert pd.read_csv("out/tables/distance_noise.csv").at[0, "ActiveSubspace"] < 1e-8
    assert len(pd.read_csv("out/tables/scores.csv")) == 9 and rl.load("out").active_dim == 1


def test_elliptic_pde_simulates_once_for_a_sweep_over_models(launch, monkeypatch):
    solved, solve = [], rl.EllipticPDE._run
    monkeypatch.setattr(rl.EllipticPDE, "_run", lambda *given: solved.append(1) or solve(*given))
    small = ["simulator.terms=8", "simulator.cells=10", "study.fixed_dims=[]", "~compare"]
    sweep = ["study.correlation_lengths=1", "model=subspace,active_subspace"]
    launch("-m", "experiment=elliptic_pde", *SMALL[:3], *small, *sweep)
    assert (
        len(solved) == 100 and max(read_metrics(f"out/{job}")["test_nrmse"] for job in "01") < 0.2
    )


def test_elliptic_pde_on_stored_runs(launch):
    x = np.random.default_rng(0).normal(size=(50, 5))
    Path("data/elliptic_a").mkdir(parents=True)
    for name, array in zip("XYG", (x, *rl.EllipticPDE(1, 5, 8).value_and_gradient(x)), strict=True):
        np.save(f"data/elliptic_a/{name}.npy", array)
    launch("experiment=elliptic_pde", *SMALL, "data.path=data", "study.fixed_dims=[]")
    assert read_metrics()["test_nrmse/elliptic_a/classic"] < 0.2
    assert rl.load("out").summary["y"].runs == 40


def test_granular_crystal(launch):
    sizes = ["study.samples=2000", "study.n_direct=1000", "study.n_local=40", "simulator.beads=12"]
    launch(
        "experiment=granular_crystal",
        *SMALL,
        *sizes,
        "simulator.probes=[10]",
        "~study.cases.radius",
    )
    actual = read_metrics()
    assert actual["test_nrmse"] < 0.1 and actual["std_error/modulus_1/model"] < 0.1
    assert Path("out/figures/modulus_model_joint.png").exists()
    with pytest.raises(SystemExit, match="needs gradients"):
        launch("experiment=granular_crystal", *SMALL[1:], "model=active_subspace")


def test_own_simulator(launch):
    Path("inputs.csv").write_text("name,low,high\na,0,1\nb,0,2")
    own = ["simulator._target_=numpy.sum", "+simulator.axis=1", "inputs=inputs.csv"]
    launch("experiment=own_simulator", *SMALL, *own)
    assert read_metrics()["test_nrmse"] < 0.01 and "test_nrmse/own/classic" not in read_metrics()
