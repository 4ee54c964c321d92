import os
import shutil
from itertools import count
from pathlib import Path

import pytest

import ridgeline as rl
from ridgeline.cli.output_directory import open_output_directory

OLD = {"metrics.json": "old", "tables/a.csv": "old", "tables/stale.csv": "old"}
NEW = {"metrics.json": "new", "tables/a.csv": "new", "figures/b.png": "new"}


def publish(path, files, task="fit", inputs=(), overwrite=True):
    with open_output_directory(
        path, task, files, dict.fromkeys(inputs, ""), overwrite=overwrite
    ) as directory:
        for name, text in files.items():
            (directory.staging / name).parent.mkdir(exist_ok=True)
            (directory.staging / name).write_text(text)
        return directory.publish()


def read_files(path):
    return {
        f.relative_to(path).as_posix(): f.read_text() for f in path.rglob("[!.]*") if f.is_file()
    }


def test_overwrite_removes_stale_results_and_keeps_the_users_files(tmp_path):
    out = tmp_path / "out"
    publish(out, OLD | {"tables/inputs.csv": "old", "report.html": "old"})
    edits = {
        "notes.txt": "mine",
        "tables/inputs.csv": "mine",
        "tables/a.csv": "mine",
        "report.html": "mine",
    }
    for name, text in edits.items():
        (out / name).write_text(text)
    with pytest.raises(rl.InputError, match="overwrite=true"):
        publish(out, NEW, overwrite=False)
    for _ in range(2):
        publish(out, NEW | {"tables/inputs.csv": "new"})
        assert read_files(out) == edits | NEW | {
            "tables/a.kept.csv": "mine",
            "tables/inputs.new.csv": "new",
        }
    assert list(tmp_path.iterdir()) == [out]


def test_tasks_share_a_directory_and_a_new_model_removes_its_predictions(tmp_path):
    out, model = tmp_path / "out", {"model.safetensors": "old"}
    publish(out, {"runs.csv": "kept"}, "simulate")
    publish(out, OLD | model, inputs=[out / "runs.csv"])
    publish(out, {"predictions.csv": "old"}, "predict", [out / "model.safetensors"])
    publish(out, NEW, "sensitivity", [out / "model.safetensors"])
    assert read_files(out) == NEW | model | {"runs.csv": "kept", "predictions.csv": "old"}
    publish(out, {"model.safetensors": "new", "metrics.json": "newer"})
    assert read_files(out) == {
        "model.safetensors": "new",
        "metrics.json": "newer",
        "runs.csv": "kept",
    }


def test_second_launch_is_refused_while_the_first_runs(tmp_path):
    with (
        open_output_directory(tmp_path / "out", "fit", [], {}, overwrite=True),
        pytest.raises(rl.InputError, match="Another launch"),
    ):
        publish(tmp_path / "out", NEW)


def test_failure_keeps_the_old_results_and_the_checkpoints(tmp_path):
    out = tmp_path / "out"
    publish(out, OLD)
    out.chmod(0o700)
    with (
        pytest.raises(OSError, match="space"),
        open_output_directory(out, "fit", [], {}, overwrite=True) as directory,
    ):
        directory.checkpoints.mkdir()
        (directory.staging / "metrics.json").write_text("partial")
        raise OSError("No space left on device")
    assert read_files(out) == OLD and directory.checkpoints.exists()
    publish(out, NEW)
    assert list(tmp_path.iterdir()) == [out] and out.stat().st_mode & 0o77 == 0


@pytest.mark.parametrize("user_files", [{}, {"notes.txt": "mine"}])
def test_kill_at_any_step_never_mixes_results(tmp_path, monkeypatch, user_files):
    """A copy of the tree before each rename or removal is what a kill there would leave."""
    live, states = tmp_path / "live", []
    publish(live / "out", OLD)
    for name, text in user_files.items():
        (live / "out" / name).write_text(text)
    numbers = count()

    def record_before(function):
        def run(*arguments, **options):
            states.append(shutil.copytree(live, tmp_path / str(next(numbers))))
            return function(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, record_before(getattr(os, name)))
        publish(live / "out", NEW)
    complete = [OLD | user_files, NEW | user_files]
    assert len(states) > 5
    for state in states:
        files = read_files(state / "out")
        assert not {"old", "new"} <= set(files.values())
        assert files in complete or ("metrics.json" not in files and (user_files or not files))
        with open_output_directory(state / "out", "fit", [], {}, overwrite=True):
            assert read_files(state / "out") in complete


def test_working_directory_can_be_the_output_directory(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    publish(Path(), NEW)
    assert Path("metrics.json").read_text() == "new"
