import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ridgeline as rl

FIT = "-m", "task=fit", "data.path=runs.csv", "data.outputs=y", "out=sweep"


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.fixture
def runs(launch):
    x = rl.design({"a": (-1, 1), "b": (-1, 1)}, 40)
    x.assign(y=x["a"] + x["b"] ** 2).to_csv("runs.csv", index=False)


def test_sweep_continues_after_failure_and_skips_finished_jobs(launch, runs):
    with pytest.raises(SystemExit, match="n_train"):
        launch(*FIT, "model=linear", "data.n_train=99,20")
    launch("task=gather", "sweep_path=sweep", "out=partial")
    assert read_metrics("partial")["unfinished_jobs"] == 1
    before = Path("sweep/1/metrics.json").stat().st_mtime_ns
    launch(*FIT, "model=linear,ard", "data.n_train=20")
    assert Path("sweep/1/metrics.json").stat().st_mtime_ns == before
    launch("task=gather", "sweep_path=sweep", "out=all")
    table = pd.read_csv("all/tables/jobs.csv", dtype={"job": str}).set_index("model")
    assert (
        sorted(table.index) == ["ARDGP", "LinearModel"]
        and read_metrics("all")["unfinished_jobs"] == 0
    )
    assert table["crps"].idxmin() == table["log_density"].idxmax() == "ARDGP"
    first, second = (
        pd.read_csv(f"sweep/{job}/tables/validation.csv")["row"] for job in table["job"]
    )
    assert first.equals(second)
    Path("runs.csv").touch()
    launch(*FIT, "model=linear", "data.n_train=20")
    assert Path("sweep/1/metrics.json").stat().st_mtime_ns == before
    Path("runs.csv").write_text(Path("runs.csv").read_text().replace("0.1", "0.2"))
    os.utime("runs.csv", (0, 0))
    with pytest.raises(SystemExit, match=r"runs\.csv has changed"):
        launch(*FIT, "model=linear", "data.n_train=20")


@pytest.mark.parametrize(("launcher", "package"), [("joblib", "joblib"), ("local", "submitit")])
def test_launchers(launch, runs, launcher, package):
    pytest.importorskip(f"hydra_plugins.hydra_{package}_launcher")
    settings = "model=linear", "data.n_train=20", "tracking=disabled", f"launcher={launcher}"
    subprocess.run([Path(sys.executable).with_name("ridgeline"), *FIT, *settings], check=True)
    assert 0 < read_metrics("sweep/0")["test_nrmse"] < 1


def test_specification_drives_propagate_optimize_and_suggest(launch, two_resonators):
    hz, x = np.linspace(9e9, 11e9, 41), rl.design({"a": (-1, 1), "b": (-1, 1)}, 20)
    model = rl.TwoStageSurrogate(order=2).fit(x, two_resonators(x.to_numpy(), hz), hz)
    model.save("model.safetensors")
    model.to_networks([[0.4, 0.2]])[0].write_touchstone("target")
    Path("mask.csv").write_text("Quantity;From;To;Min\nS21_db;9,95e9;10,05e9;-3\n")
    Path("scatter.csv").write_text("name,nominal,std\n*,0.2,0.1\n")
    given = "model_path=model.safetensors", "specification=mask.csv"
    launch("task=propagate", *given, "inputs=scatter.csv", "samples=2000", "out=yield")
    launch("task=optimize", *given, "tolerances=scatter.csv", "count=1", "out=best")
    assert 0 < read_metrics("yield")["yield"] < read_metrics("best")["best"]
    assert Path("yield/figures/mask_1.png").exists()
    launch("task=optimize", given[0], "target=target.s2p", "count=1", "out=match")
    assert pd.read_csv("match/tables/designs.csv").at[0, "a"] == pytest.approx(0.4, abs=0.01)
    launch("task=suggest", given[0], "count=3", "steps=0.1", "out=next")
    actual = pd.read_csv("next/suggestions.csv")
    assert list(actual) == ["a", "b"] and actual.equals(actual.round(1)) and len(actual) == 3


def test_curved_manifold_study(launch):
    launch(
        "experiment=curved_manifold",
        "study={forms:[valley],input_dim:8,n_train:90,n_test:100}",
        "out=s",
    )
    assert (
        read_metrics("s")["test_nrmse"]
        < 0.7 * read_metrics("s")["test_nrmse/valley/linear_subspace"]
    )


def test_inverse_design_study(launch):
    small = "simulator.points=61", "+simulator.harmonics=16", "+simulator.degree=2"
    launch("experiment=inverse_design", *small, "study={n_train:40,n_check:40,count:1}", "out=s")
    assert read_metrics("s")["surrogate_yield"] == pytest.approx(
        read_metrics("s")["simulated_yield"], abs=0.15
    )
