import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ridgeline as rl

QUICK = "task=calibrate", "model_path=model.safetensors", "inputs=priors.csv", "warmup=30"
T = np.linspace(0, 2, 15)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.fixture
def runs(launch):
    Path("priors.csv").write_text("name,low,high\nrate,0.5,2\n")
    return rl.design({"load": (1, 2), "rate": (0.5, 2)}, 20)


def test_scalar_calibration_supports_predict_and_propagate(launch, runs):
    rl.SubspaceGP().fit(runs, (runs["load"] * runs["rate"]).rename("force")).save(
        "model.safetensors"
    )
    Path("seen.csv").write_text("Load;force;sd\n1,2;1,56;0,01\n1,5;;\n1,8;2,34;0,02\n")
    launch(*QUICK, "data.path=seen.csv", "noise=sd", "chains=32", "out=post")
    assert read_metrics("post")["theta_mean"] == pytest.approx(1.3, abs=0.02)
    launch("task=predict", "model_path=post", "data.path=seen.csv", "out=new")
    assert_allclose(pd.read_csv("new/predictions.csv")["mean"], [1.56, 1.95, 2.34], atol=0.02)
    Path("scatter.csv").write_text("name,nominal,std\nload,1.5,0.1\n")
    launch("task=propagate", "model_path=post", "inputs=scatter.csv", "samples=2000", "out=spread")
    assert pd.read_csv("spread/samples.csv")["force"].std() == pytest.approx(0.13, rel=0.1)
    with pytest.raises(SystemExit, match="did not converge"):
        launch(*QUICK, "data.path=seen.csv", "chains=2", "draws=5", "out=failed")
    assert read_metrics("failed")["converged"] == 0


def test_curves_with_gaps_and_replicates_in_a_long_table(launch, runs):
    curves = runs[["load"]].to_numpy() * np.exp(-runs[["rate"]].to_numpy() * T)
    rl.CurveSurrogate().fit(runs, curves, T).save("model.safetensors")
    rows = [(a, t, a * np.exp(-1.3 * t)) for a in (1.2, 1.2, 1.8) for t in (0.1, 0.7, 1.5)]
    pd.DataFrame(rows[1:], columns=["load", "time", "level"]).to_csv("seen.csv", index=False)
    launch(*QUICK, "data.path=seen.csv", "data.index=time", "noise=0.01", "draws=60", "out=post")
    assert read_metrics("post")["theta_mean"] == pytest.approx(1.3, abs=0.03)
    assert rl.load("post").measurements.y.isfinite().sum() == 8


def test_one_touchstone_file_without_design_inputs(launch, two_resonators):
    hz, x = np.linspace(9e9, 11e9, 31), rl.design({"a": (-1, 1), "b": (-1, 1)}, 20)
    model = rl.TwoStageSurrogate(order=2).fit(x, two_resonators(x.to_numpy(), hz), hz)
    model.save("model.safetensors")
    model.to_networks([[0.4, 0.2]])[0].write_touchstone("part")
    Path("priors.csv").write_text("name,low,high\n*,-1,1\n")
    launch(*QUICK, "data.path=part.s2p", "noise=0.01", "draws=60", "out=post")
    assert read_metrics("post")["theta_mean/b"] == pytest.approx(0.2, abs=0.03)
    launch("task=predict", "model_path=post", "part=discrepancy", "out=new")
    assert pd.read_csv("new/predictions.csv")["mean"].max() < 0.01


def test_metamaterial_study(launch):
    small = "simulator.points=41", "+simulator.harmonics=16", "+simulator.degree=2"
    launch(
        "experiment=metamaterial", *small, "study={n_train:30,n_observed:5,n_test:5}", "out=study"
    )
    actual = read_metrics("study")
    assert abs(actual["theta_mean"] - 3.17) < 3 * actual["theta_std"] < 0.3
    assert actual["r_hat_max"] < 1.05 and actual["error_ratio"] < 0.4
    assert Path("study/figures/before_and_after.png").exists()
