import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import wandb

import ridgeline as rl
from ridgeline.cli.main import main

NAMES = ["<script>", "=1+1", r"$\x_1$", "é b", "[/b]", "f", "g", "h"]
FIT = ["task=fit", "data.path=runs.csv", "data.outputs=y", "validation.folds=2"]


@pytest.fixture(autouse=True)
def runs_file(tmp_path, ridge):
    x, y = ridge(60)
    y[4] = np.nan
    pd.DataFrame(x, columns=NAMES).assign(y=y).to_csv(tmp_path / "runs.csv", index=False)


def test_fit_then_predict(launch, capsys):
    launch(*FIT, "out=fit")
    assert "rows 6" in capsys.readouterr().out
    runs, model = pd.read_csv("runs.csv"), rl.load("fit")
    metrics = json.loads(Path("fit/metrics.json").read_text())
    expected = rl.validate(rl.SubspaceGP(), runs[NAMES], runs["y"], folds=2)
    assert metrics["test_nrmse"] == pytest.approx(expected.nrmse)
    assert metrics["coverage_95"] == expected.coverage_95
    assert metrics["runs"] == model.summary["y"].runs == 59 and metrics["failed_runs"] == 1
    page = Path("fit/report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 6 and not re.search(r'<script|(src|href)="(?!data:)', page)
    assert "'=1+1" in Path("fit/tables/projection.csv").read_text(encoding="utf-8")

    runs[NAMES[::-1]].to_parquet("new.parquet")
    launch("task=predict", "model_path=fit", "data.path=new.parquet", "out=new")
    assert [file.name for file in Path("new").glob("[!.]*")] == ["predictions.csv"]
    written, prediction = pd.read_csv("new/predictions.csv"), model.predict(runs)
    np.testing.assert_allclose(
        written[["mean", "std", "low", "high"]].T,
        [prediction.mean, prediction.std, *prediction.interval()],
    )

    before = Path("fit/model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="overwrite=true"):
        launch(*FIT, "out=fit")
    assert Path("fit/model.safetensors").read_bytes() == before


def test_several_outputs_from_a_second_file(launch):
    runs = pd.read_csv("runs.csv")
    np.save("y.npy", np.c_[runs["f"] ** 2, np.ones(60)])
    Path("out/figures").mkdir(parents=True)
    launch(*FIT[:2], "data.inputs=[f,g]", "data.outputs_path=y.npy", "out=out", "overwrite=true")
    assert json.loads(Path("out/metrics.json").read_text())["test_nrmse/0"] < 0.05
    launch("task=predict", "model_path=out", "data.path=runs.csv", "out=out")
    written = pd.read_csv("out/predictions.csv")
    np.testing.assert_allclose(written[["mean_0", "mean_1"]], np.load("y.npy"), atol=1e-3)


def test_custom_kernel_is_imported_from_config_dir(launch):
    Path("mine/model").mkdir(parents=True)
    Path("mine/my_kernels.py").write_text(
        "import gpytorch\n"
        "class Cauchy(gpytorch.kernels.Kernel):\n"
        "    has_lengthscale = True\n"
        "    def forward(self, a, b, diag=False, **params):\n"
        "        a, b = a / self.lengthscale, b / self.lengthscale\n"
        "        return 1 / (1 + self.covar_dist(a, b, diag=diag, square_dist=True))\n"
    )
    Path("mine/model/cauchy.yaml").write_text(
        "defaults: [subspace, _self_]\nactive_dim: 2\nkernel: {_target_: my_kernels.Cauchy}\n"
    )
    own = ["--config-dir", "mine", "model=cauchy"]
    launch(*own, *FIT, "out=fit")
    predict = ["task=predict", "model_path=fit", "data.path=runs.csv", "out=fit"]
    with pytest.raises(SystemExit, match="its own Cauchy"):
        launch(*predict)
    launch(*own, *predict)
    errors = pd.read_csv("fit/predictions.csv")["mean"] - pd.read_csv("runs.csv")["y"]
    assert errors.abs().max() < 0.15


def test_each_job_of_a_sweep_has_its_own_offline_wandb_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb"))
    command = Path(sys.executable).with_name("ridgeline")
    sweep = [
        "-m",
        "experiment=synthetic_quadratic",
        "seed=1,2",
        "~compare",
        *(f"study.{key}=[]" for key in ("fixed_dims", "sizes", "noise_variances")),
        "study.true_dims=1",
        "study.noise_variance=1e-4",
        "out=sweep",
    ]
    done = subprocess.run([command, *sweep], cwd=tmp_path, check=True, capture_output=True)
    assert b"wandb failed" not in done.stderr
    for job in "01":
        metrics = json.loads((tmp_path / "sweep" / job / "metrics.json").read_text())
        assert metrics["subspace_distance/true_1/model"] < 0.02 and metrics["test_nrmse"] < 0.05
        (log,) = (tmp_path / "sweep" / job).glob("wandb/offline-run-*/*.wandb")
        for entry in (
            "loss/",
            "figures/true_1_model_response_1d",
            "tables/scores",
            "model.safetensors",
        ):
            assert entry.encode() in log.read_bytes()


def test_wandb_failure_keeps_the_results(launch, monkeypatch, capsys):
    def refuse(**options):
        raise wandb.errors.CommError("no route")

    monkeypatch.setattr(wandb, "init", refuse)
    launch(*FIT, "out=fit", tracking="online")
    assert "no route" in capsys.readouterr().err and rl.load("fit").summary["y"].runs == 59


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "Choose what to run"),
        (["task=fit"], "data.path"),
        (["task=fly"], "fly.*fit.*predict"),
        (FIT[:2], "data.outputs"),
        ([*FIT, "data.input=f"], "data.input"),
        ([*FIT, "data.outputs=Drag (N)"], r"""data.outputs='Drag \(N\)'"""),
        ([*FIT, "data.path=none.csv"], "no file none.csv"),
        ([*FIT, "model.active_dim=99"], "active_dim is 99"),
        ([*FIT, "+model.kernel._target_=no.Such"], "no.Such"),
        ([*FIT, "seed=one"], "seed"),
        (["task=predict", "model_path=runs.csv", "data.path=runs.csv"], "not a ridgeline model"),
    ],
)
def test_invalid_settings_exit_with_one_line_message(launch, arguments, message):
    with pytest.raises(SystemExit, match=message) as stop:
        launch(*arguments)
    assert "\n" not in str(stop.value)


def test_no_arguments_lists_tasks_and_experiments(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ridgeline"])
    main()
    assert re.search(
        r"task=fit .*task=predict .*synthetic_quadratic", capsys.readouterr().out, re.S
    )


def test_console_script_prints_input_error_without_traceback(tmp_path):
    command = [Path(sys.executable).with_name("ridgeline"), "task=fit"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(r"ridgeline: .*data\.path.*\n", done.stderr)


def test_badly_scaled_table_is_fitted_and_outlier_is_reported(launch, capsys):
    x = rl.design({"tiny": (0, 1e-10), "huge": (0, 1e10)}, 30).assign(count=np.arange(30) % 4)
    x = pd.concat([x, x[:5]]).assign(held=3, twin=lambda x: 2 * x["tiny"])
    truth = 1e-15 * (np.sin(2e10 * x["tiny"]) + x["huge"] / 1e10 + x["count"])
    x.assign(y=np.where(np.arange(35) == 9, -9999, truth)).to_csv("runs.csv", index=False)
    with pytest.raises(SystemExit, match=r"rows \[11\]"):
        launch(*FIT, "out=fit")
    launch(*FIT, "out=fit", "model.keep_outliers=false")
    assert "outliers at rows [11]" in capsys.readouterr().out
    x[x.columns[::-1]].to_csv("new.csv", index=False)
    launch("task=predict", "model_path=fit", "data.path=new.csv", "out=fit")
    np.testing.assert_allclose(pd.read_csv("fit/predictions.csv")["mean"], truth, atol=2e-17)
    assert "fitted without 1 outlier" in capsys.readouterr().out
    launch(
        "task=propagate", "model_path=fit", "inputs=fit/tables/inputs.csv", "samples=99", "out=p"
    )
    assert "fitted without 1 outlier" in Path("p/report.html").read_text(encoding="utf-8")
