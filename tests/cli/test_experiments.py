"""External experiments, `RunContext`, objectives and the Optuna sweeper, through the command."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas as pd
import pytest
import yaml

import ridgeline as rl
from ridgeline.cli import main

DOCS = Path(__file__).parents[2] / "docs"
COMMAND = Path(sys.executable).with_name("ridgeline")
FIT = "task=fit", "model=linear", "data.path=runs.csv", "data.outputs=y", "validation.folds=2"


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def find_commands(text):
    """Return the arguments of each indented `ridgeline` command in Markdown text."""
    lines = re.findall(r"^    ridgeline (.*)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line) for line in lines]


@pytest.fixture(autouse=True)
def runs(launch):
    x = rl.design({"a": (-1, 1), "b": (-1, 1)}, 40)
    x.assign(y=x["a"] + x["b"] ** 2).to_csv("runs.csv", index=False)


@pytest.fixture
def define_experiment(launch):
    """Write an experiment with the given function body, and return the arguments that run it."""

    def write_files(body, parameters="config, context"):
        Path("mine/experiment").mkdir(parents=True, exist_ok=True)
        Path("mine/experiment/probe.yaml").write_text(
            "# @package _global_\n"
            "task: {name: probe, function: external.run_experiment, products: [extra.txt]}\n"
        )
        body = textwrap.indent(textwrap.dedent(body), "    ")
        Path("mine/external.py").write_text(f"def run_experiment({parameters}):\n{body}\n")
        return "--config-dir", "mine", "experiment=probe", "out=out"

    yield write_files
    sys.modules.pop("external", None)


@pytest.fixture
def objectives(monkeypatch):
    """The value that each job returns to Hydra."""
    values, run_job = [], main.run_job

    def record_objective(config):
        values.append(run_job(config))
        return values[-1]

    monkeypatch.setattr(main, "run_job", record_objective)
    return values


def test_tutorial_runs_through_the_command(launch, objectives):
    text = (DOCS / "tutorial-experiment.md").read_text(encoding="utf-8")
    for block in re.findall(r"```\w+\n(.*?)```", text, re.S):
        path = Path(re.search(r"^# (mine/\S+)", block, re.M)[1])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
    for arguments in find_commands(text):
        launch(*arguments)
    curve = pd.read_csv("curve/tables/learning_curve.csv", index_col="run_count")["nrmse"]
    assert objectives[0] == read_metrics("curve")["test_nrmse"] == pytest.approx(curve[30])
    assert curve[30] < min(curve[15], 0.1)
    assert Path("curve/report.html").read_text(encoding="utf-8").count("<img") == 1
    assert Path("curve/figures/learning_curve.png").exists()
    assert rl.load("curve").n_features_in_ == 3
    jobs = pd.read_csv("comparison/tables/jobs.csv", index_col="model")
    assert jobs["test_nrmse"].idxmin() == "ARDGP"


def test_failure_publishes_nothing_and_keeps_checkpoints(launch, define_experiment):
    arguments = define_experiment("""
        (context.staging_directory / "extra.txt").write_text("result")
        context.log_note("Resumed.")
        if not context.checkpoint_directory.exists():
            context.checkpoint_directory.mkdir()
            raise RuntimeError("first attempt")
    """)
    with pytest.raises(RuntimeError, match="first attempt"):
        launch(*arguments)
    assert not list(Path("out").iterdir())
    launch(*arguments)
    assert Path("out/extra.txt").read_text() == "result" and not list(Path().glob(".out*"))
    assert "Resumed." in Path("out/report.html").read_text(encoding="utf-8")


def test_existing_product_is_refused_before_the_function_runs(launch, define_experiment):
    Path("out").mkdir()
    Path("out/extra.txt").touch()
    with pytest.raises(SystemExit, match=r"already holds 'extra\.txt'"):
        launch(*define_experiment("raise AssertionError"))


@pytest.mark.parametrize(
    ("body", "message", "is_published"),
    [
        ("context.log_metrics({'a': [1, 2]})", "'a' must be a real scalar", False),
        ("import pandas; context.log_table('a/b', pandas.DataFrame())", "file name", False),
        ("context.log_model(None, '../model')", "inside the output directory", False),
        ("context.publish(); context.publish()", "published already", True),
        ("context.publish(); context.log_metrics({'a': 1})", "published already", True),
        ("return {'a': 1}", "must return a number", True),
    ],
)
def test_invalid_context_use_gives_a_message(
    launch, define_experiment, body, message, is_published
):
    with pytest.raises(SystemExit, match=message):
        launch(*define_experiment(body))
    assert Path("out/metrics.json").exists() == is_published


@pytest.mark.parametrize("parameters", ["config", "config, verbose=False"])
def test_function_without_context_parameter_gets_only_config(
    launch, define_experiment, objectives, parameters
):
    arguments = define_experiment("return config.seed, locals().get('verbose', False)", parameters)
    launch(*arguments, "seed=3")
    assert objectives == [(3, False)] and not list(Path("out").iterdir())
    with pytest.raises(SystemExit, match="logs no metrics"):
        launch(*arguments, "objective=crps")


def test_unknown_function_gives_a_message(launch):
    with pytest.raises(SystemExit, match=r"Cannot import task\.function 'absent\.run'"):
        launch(*FIT, "task.function=absent.run")


def test_fit_returns_the_selected_metrics_also_when_skipped(launch, objectives, capsys):
    for settings in ([], [], ["objective=crps"], ["objective=[crps,coverage_95]"]):
        launch("-m", *FIT, "out=sweep", *settings)
    metrics = read_metrics("sweep/0")
    assert capsys.readouterr().out.count("finished already") == 3
    assert objectives == [
        metrics["test_nrmse"],
        metrics["test_nrmse"],
        metrics["crps"],
        [metrics["crps"], metrics["coverage_95"]],
    ]


def test_unknown_objective_lists_the_metrics_and_keeps_the_results(launch):
    with pytest.raises(SystemExit, match=r"objective names 'rmse'.*'test_nrmse'"):
        launch(*FIT, "out=fit", "objective=rmse")
    assert rl.load("fit").n_features_in_ == 2


def test_skipped_job_has_an_objective_only_if_its_function_returned(
    launch, define_experiment, objectives
):
    arguments = define_experiment("""
        context.log_metrics({"loss": 1.0})
        context.publish()
        if config.seed:
            raise RuntimeError("did not converge")
        return 2.5
    """)
    with pytest.raises(RuntimeError, match="did not converge"):
        launch("-m", *arguments, "seed=0,1")
    launch("-m", *arguments, "seed=0,1")
    launch("-m", *arguments, "seed=0,1", "objective=loss")
    assert objectives == [2.5, 2.5, None, 1.0, None]


def test_optuna_sweep_finds_the_best_model_and_reuses_finished_jobs():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    text = (DOCS / "sweeps.md").read_text(encoding="utf-8").partition("## Optuna")[2]
    arguments = [*find_commands(text)[0], "model=linear,ard", "hydra.sweeper.n_trials=5"]
    arguments = [each for each in arguments if not each.startswith("model=subspace")]
    result = subprocess.run(
        [COMMAND, *arguments, "data.n_train=20", "tracking=disabled"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    errors = [read_metrics(path.parent)["test_nrmse"] for path in Path().glob("*/*/metrics.json")]
    best = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert len(errors) == 2 and result.stdout.count("finished already") == 3
    assert (best["best_params"], best["best_value"]) == ({"model": "ard"}, min(errors))
