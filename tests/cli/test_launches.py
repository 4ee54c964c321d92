"""Settings, launchers and tracking, through the command."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose

import ridgeline as rl
from ridgeline.estimators import subspace
from ridgeline.models import sparse

COMMAND = Path(sys.executable).with_name("ridgeline")
WANDB_FILES = Path(__file__).parents[2] / "experiments" / "wandb"
FIT = "task=fit", "model=linear", "data.path=runs.csv", "data.outputs=y", "validation.folds=2"


@pytest.fixture(autouse=True)
def runs(launch):
    x = rl.design({"a": (1, 2), "b": (0, 1)}, 60)
    x.assign(y=x.a + 2 * x.b).to_csv("runs.csv", index=False)
    return x


def follow_hint(launch, *arguments):
    with pytest.raises(SystemExit, match="need quotes") as stop:
        launch(*arguments)
    launch(*arguments[:-1], *shlex.split(str(stop.value).partition("need quotes: ")[2]))


def test_hints_for_non_ascii_lists_and_mappings_work(launch, runs):
    runs.set_axis(["Höhe [mm]", "Länge"], axis=1).assign(Δp=runs.a).to_csv("runs.csv", index=False)
    follow_hint(launch, *FIT, "data.outputs='Δp'", "out=fit", "data.inputs=[Höhe [mm], Länge]")
    propagate = "task=propagate", "model_path=fit", "inputs=fit/tables/inputs.csv", "samples=999"
    follow_hint(launch, *propagate, "out=p", "above={Δp: 1.75}")
    metrics = json.loads(Path("p/metrics.json").read_text())
    assert metrics["probability_above"] == pytest.approx(0.25, abs=0.05)


def test_model_overrides_reach_the_automatic_curve_model(launch, runs):
    runs.assign(y1=runs.a, y2=runs.b, y3=runs.a * runs.b)[:12].to_csv("wide.csv", index=False)
    curves = "task=fit", "data.path=wide.csv", "data.outputs=y1:y3", "data.index=header"
    launch(*curves, "model.regressor=subspace", "model.keep_outliers=true", FIT[-1], "out=fit")
    model = rl.load("fit")
    assert (type(model), model.regressor, model.keep_outliers) == (
        rl.CurveSurrogate,
        "subspace",
        True,
    )
    with pytest.raises(SystemExit, match=r"takes no 'model\.active_dim'"):
        launch(*curves, "model.active_dim=1")


def test_predict_keeps_rows_and_labels_and_converts_units(launch, runs, capsys):
    table = runs.assign(a=runs.a.map("{}mm".format), z=runs.a**2, y=runs.a + 2 * runs.b)
    table.to_csv("runs.csv", index=False)
    launch(*FIT, "data.exclude=z", "out=fit")
    assert "Inputs: a (in mm), b." in capsys.readouterr().out
    rows = "low,1100,0.1,007", "mean,1500,0.5,008", "#4,1900,0.9,009", "total,5000,0.5,010"
    Path("new.csv").write_text("\n".join(["case,A [um],b,part", *rows]))
    launch("task=predict", "model_path=fit", "data.path=new.csv", "out=new")
    result = pd.read_csv("new/predictions.csv", dtype={"part": str})
    assert result["case"].tolist() == ["low", "mean", "#4", "total"] and result["part"][0] == "007"
    assert_allclose(result["mean"], [1.3, 2.5, 3.7, 6], atol=1e-3)
    assert result["outside"].tolist() == [0, 0, 0, 1] and "Rows 5 " in capsys.readouterr().out


def test_noise_columns_and_units_reach_the_calibration(launch, runs):
    y = pd.DataFrame({"v1 [m]": runs.a, "v2": 2 * runs.a})
    rl.LinearModel().fit(runs[["a"]], y).save("model.safetensors")
    Path("priors.csv").write_text("name,low,high\na,1,2\n")
    Path("measured.csv").write_text("v2,v1 [mm],sd_v1,sd_v2\n3.6,1500,10,1\n")
    settings = "data.path=measured.csv", "noise='sd_*'", "discrepancy=false", "chains=16"
    launch(
        "task=calibrate", "model_path=model.safetensors", "inputs=priors.csv", *settings, "out=o"
    )
    theta = rl.load("o").theta
    assert (theta.mean(), theta.std()) == pytest.approx((1.5, 0.01), abs=0.003)


def test_interrupted_fit_resumes_from_its_checkpoints(launch, monkeypatch):
    passes, one_pass = [], sparse._one_pass

    def interrupt_third(*arguments):
        passes.append(None)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return one_pass(*arguments)

    monkeypatch.setattr(subspace, "MAX_RUNS", 40)
    monkeypatch.setattr(sparse, "_INDUCING", 20)
    monkeypatch.setattr(sparse, "_one_pass", interrupt_third)
    arguments = "task=fit", "data.path=runs.csv", "data.outputs=y", "data.n_train=50"
    with pytest.raises(SystemExit):
        launch(*arguments)
    launch(*arguments)
    assert len(passes) == sparse.PASSES + 1 and not list(Path("outputs").glob(".*"))


def test_overwriting_a_sweep_removes_its_earlier_jobs(launch):
    launch("-m", *FIT, "seed=0,1", "out=sweep")
    launch("-m", *FIT, "seed=5", "out=sweep", "overwrite=true")
    assert sorted(path.name for path in Path("sweep").iterdir()) == ["0", "multirun.yaml"]


def test_slurm_launcher_without_slurm_gives_a_message(launch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="needs Slurm"):
        launch("-m", *FIT, "launcher=slurm")


def test_local_launcher_limits_its_jobs_and_keeps_the_gpus_visible():
    Path("probe.py").write_text(
        "import os, pathlib, time\n"
        "def run(config):\n"
        "    start = time.time(); time.sleep(1)\n"
        "    text = f\"{start} {time.time()} {os.environ['CUDA_VISIBLE_DEVICES']}\"\n"
        "    pathlib.Path(f'job{config.seed}').write_text(text)\n"
        "    assert config.seed\n"
    )
    settings = "task.function=probe.run", "launcher=local", "hydra.launcher.n_jobs=1", "seed=0,1"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert subprocess.run([COMMAND, "-m", *FIT, *settings], env=environment).returncode
    first, second = (Path(f"job{seed}").read_text().split() for seed in (0, 1))
    assert float(first[1]) <= float(second[0]) and first[2] == second[2] == "2,3"


def test_offline_run_is_self_contained_and_follows_the_environment(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "WANDB_"))}
    environment |= {"HOME": str(tmp_path / "home"), "WANDB_PROJECT": "my-project"}
    subprocess.run([COMMAND, *FIT, "out=fit"], env=environment, check=True)
    assert not [p for p in Path("home").rglob("*") if p.is_file() and "wandb" in p.parts]
    moved = shutil.copytree("fit", Path("moved"))
    (run,) = moved.glob("wandb/offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    assert b"my-project" in log and b"artifact" not in log
    assert rl.load(run / "files").n_features_in_ == 2 and list(run.glob("files/media/table/*/*"))
    environment["WANDB_MODE"] = "disabled"
    subprocess.run([COMMAND, *FIT, "out=fit", "overwrite=true"], env=environment, check=True)
    assert not Path("fit/wandb").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of wandb-workspaces' use of Pydantic
def test_wandb_sweep_and_dashboard_name_what_a_fit_logs(launch):
    sweep = yaml.safe_load((WANDB_FILES / "sweep.yaml").read_text())
    program, *settings, placeholder = sweep["command"]
    assert (program, placeholder) == ("ridgeline", "${args_no_hyphens}")
    settings.remove("tracking=online")
    launch(*settings, *(f"{k}={v['values'][0]}" for k, v in sweep["parameters"].items()), "out=o")
    metrics = json.loads(Path("o/metrics.json").read_text())
    assert np.isfinite(metrics[sweep["metric"]["name"]])
    pytest.importorskip("wandb_workspaces")
    script = runpy.run_path(WANDB_FILES / "dashboard.py")
    assert {*script["SCORES"], "runs"} <= set(metrics)
    assert all(Path(f"o/{key}.png").exists() for key in script["FIGURES"])
    assert len(script["build_workspace"]("entity", "project").sections) == 3
