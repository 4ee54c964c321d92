import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

SIMULATOR = """
import numpy as np

def beam(x, scale=1.0, fail_above=np.inf):
    if (x[:, 0] > fail_above).any():
        raise RuntimeError("the mesh is tangled")
    return {"<b>sag": scale * (x[:, 0] + 2 * x[:, 1]), "mass": x[:, 0] ** 2}
"""
INPUTS = """name,nominal,distribution,tolerance,low,high
=width,10,normal,3%,8,12
$d_1$,2,normal,0.2,1,3
gap,0.5,,,,
"""
SIMULATE = ["task=simulate", "simulator._target_=my_beam.beam", "data.path=design.csv", "out=."]


@pytest.fixture(autouse=True)
def files(launch, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_beam", raising=False)
    Path("my_beam.py").write_text(SIMULATOR)
    Path("inputs.csv").write_text(INPUTS)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_pipeline_from_design_to_sensitivity(launch):
    launch("task=design", "inputs=inputs.csv", "count=20", "out=.")
    launch(*SIMULATE, "+simulator.scale=2")
    launch(
        "task=fit",
        "data.path=runs.csv",
        "data.outputs=['*sag',mass]",
        "validation.folds=2",
        "out=fit",
    )
    Path("pairs.csv").write_text("=width,$d_1$,0.5")
    given = ["model_path=fit", "inputs=inputs.csv"]
    launch("task=propagate", *given, "correlation=pairs.csv", "above={mass: 110}", "out=p")
    actual = read_metrics("p")
    assert actual["std/<b>sag"] == pytest.approx(2 * (0.09 + 0.16 + 0.12) ** 0.5, rel=0.01)
    chance = scipy.stats.norm(10, 0.3).sf(110**0.5)
    assert actual["probability_above/mass"] == pytest.approx(chance, abs=0.003)
    assert "probability_above/<b>sag" not in actual
    assert len(pd.read_csv("p/samples.csv")) == 100_000
    launch("task=sensitivity", *given, "samples=1024", "out=s")
    assert read_metrics("s")["total/=width/<b>sag"] == pytest.approx(0.09 / 0.25, abs=0.01)
    for directory in "ps":
        assert "<b>sag" not in Path(directory, "report.html").read_text(encoding="utf-8")
    launch("task=propagate", "model_path=fit", "data.path=runs.csv", "output=mass", "out=own")
    assert read_metrics("own")["mean"] == pytest.approx(
        pd.read_csv("runs.csv")["mass"].mean(), rel=1e-4
    )
    Path("inputs.csv").write_text(INPUTS.replace("$d_1$,2,normal,0.2,1,3\n", ""))
    with pytest.raises(SystemExit, match=r"no row for the inputs '\$d_1\$'"):
        launch("task=propagate", *given, "out=bad")


def test_failed_simulation_keeps_finished_runs(launch, capsys):
    launch("task=design", "inputs=inputs.csv", "count=8", "method=sobol", "out=.")
    for extra in ([], ["overwrite=true"]):
        with pytest.raises(SystemExit, match=r"2 of 8 .* mesh is tangled.*runs\.csv"):
            launch(*SIMULATE, "+simulator.fail_above=11", *extra)
    assert pd.read_csv("runs.csv")["mass"].count() == 6
    with pytest.raises(SystemExit, match=r"Cannot import my_beam\.truss"):
        launch(*SIMULATE, "simulator._target_=my_beam.truss", "overwrite=true")


def test_gradients_are_matched_to_their_inputs(launch):
    Path("inputs.csv").write_text("name,low,high\nx*,-1,1")
    launch("task=design", "simulator=quadratic", "inputs=inputs.csv", "count=60", "out=.")
    launch(
        "task=simulate", "simulator=quadratic", "data.path=design.csv", "gradients=true", "out=."
    )
    runs = pd.read_csv("runs.csv")
    runs[np.random.default_rng(0).permutation(runs.columns)].to_csv("runs.csv", index=False)
    columns = ["data.outputs=y", "data.gradients=gradient_*", "validation.folds=2"]
    launch("task=fit", "model=active_subspace", "data.path=runs.csv", *columns, "out=fit")
    assert read_metrics("fit")["test_nrmse"] < 0.02 and read_metrics("fit")["inputs"] == 10
