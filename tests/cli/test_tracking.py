"""The names, tags and traces of wandb runs, which are all offline."""

import math
from pathlib import Path

import pytest
import wandb

import ridgeline as rl
from ridgeline.cli import calibrate
from ridgeline.core.progress import Progress

FIT = "task=fit", "model=linear", "data.path=runs.csv", "data.outputs=y", "validation.folds=2"


@pytest.fixture(autouse=True)
def runs(launch):
    x = rl.design({"a": (1, 2), "b": (0, 1)}, 30)
    x.assign(y=x["a"] + 2 * x["b"]).to_csv("runs.csv", index=False)
    return x


@pytest.fixture
def finished_runs(tmp_path, monkeypatch):
    """Each wandb run's attributes, read before it finishes because an offline run has no JSON."""
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb"))
    for name in ("WANDB_NAME", "WANDB_TAGS"):
        monkeypatch.delenv(name, raising=False)
    snapshots, finish = [], wandb.Run.finish

    def record_run(run, *arguments):
        snapshots.append(
            {"name": run.name, "group": run.group, "tags": run.tags, "summary": dict(run.summary)}
        )
        finish(run, *arguments)

    monkeypatch.setattr(wandb.Run, "finish", record_run)
    return snapshots


def select_curves(summary):
    return {key: value for key, value in summary.items() if key.startswith(("loss/", "traces/"))}


def test_fit_has_default_name_and_tags_and_logs_traces(launch, finished_runs, monkeypatch):
    fit = rl.LinearModel.fit

    def fit_with_traces(self, *arguments, callback=None, **options):
        for step in (1, 2) if callback else ():
            callback(Progress("first stage", -step, step / 2, {"noise": step / 10, "angle/1": 3}))
        return fit(self, *arguments, **options)

    monkeypatch.setattr(rl.LinearModel, "fit", fit_with_traces)
    launch(*FIT, "out=baseline", tracking="offline")
    (run,) = finished_runs
    assert run["name"] == "fit-runs-baseline"
    assert run["tags"] == ("task:fit", "data:runs", "model:LinearModel")
    assert select_curves(run["summary"]) == {
        "loss/fit/first_stage": -2,
        "traces/fit/first_stage/noise": 0.2,
        "traces/fit/first_stage/angle/1": 3,
    }


def test_sweep_jobs_are_named_by_their_swept_overrides(launch, finished_runs):
    launch("-m", *FIT, "seed=1,2", "out=sweep", tracking="offline")
    assert [(run["name"], run["group"]) for run in finished_runs] == [
        ("fit-runs seed=1", "sweep"),
        ("fit-runs seed=2", "sweep"),
    ]


def test_calibration_has_custom_name_and_tags_and_logs_sampler_traces(
    launch, runs, finished_runs, monkeypatch
):
    def calibrate_with_traces(*arguments, callback, **options):
        callback(Progress("warmup", math.nan, 0.5, {"step_size": 0.25}))
        return rl.calibrate(*arguments, **options)

    monkeypatch.setattr(calibrate, "calibrate", calibrate_with_traces)
    monkeypatch.setenv("WANDB_TAGS", "cluster")
    rl.LinearModel().fit(runs[["a"]], runs["a"].rename("y")).save("model.safetensors")
    Path("priors.csv").write_text("name,low,high\na,1,2\n")
    Path("measured.csv").write_text("y\n1.5\n")
    files = "model_path=model.safetensors", "inputs=priors.csv", "data.path=measured.csv"
    labels = "tracking.name=trial", f"tracking.tags=[paper,{'x' * 70}]"
    settings = "noise=0.01", "discrepancy=false", "chains=16"
    launch("task=calibrate", *files, *settings, *labels, tracking="offline")
    (run,) = finished_runs
    assert run["name"] == "trial"
    assert {"task:calibrate", "cluster", "paper", "x" * 64} <= set(run["tags"])
    assert select_curves(run["summary"]) == {"traces/calibration/warmup/step_size": 0.25}


def test_invalid_settings_create_no_wandb_run(launch, finished_runs):
    with pytest.raises(SystemExit, match=r"no file absent\.csv"):
        launch(*FIT, "data.path=absent.csv", tracking="offline")
    assert not finished_runs
