"""Logging a job to wandb. A wandb error never fails the job."""

__lazy_modules__ = ["wandb"]

import glob
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import wandb

from ridgeline.core.progress import Progress
from ridgeline.reporting.report import Report

OFFLINE_MODES = "offline", "dryrun"
_MAX_TAG_LENGTH = 64  # wandb raises on longer tags


def _normalize_tags(tags: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tag[:_MAX_TAG_LENGTH] for tag in tags if tag))


class Tracker:
    """One wandb run. After a wandb error it prints one warning, and ignores further calls.

    Args:
        directory: The parent of the run's `wandb` directory.
        config: The run's settings, as plain containers.
        options: Arguments of `wandb.init`, including `mode`.
    """

    def __init__(
        self, directory: Path, config: dict[str, object], options: Mapping[str, Any]
    ) -> None:
        self._directory, self._config, self._options = directory, config, options
        self._run: Any = None
        self._is_enabled, self._has_started = options["mode"] != "disabled", False

    def _call_wandb(self, action: Callable[[], object]) -> None:
        if not self._is_enabled:
            return
        try:
            action()
        except Exception as error:
            self._is_enabled = False
            print(f"wandb failed, and the job continues without it: {error}", file=sys.stderr)

    def start(self) -> None:
        """Create the run on the first call, so that a job with invalid settings creates none."""

        def create_run() -> None:
            self._has_started = True
            options = {**self._options, "tags": _normalize_tags(self._options.get("tags", ()))}
            settings = wandb.Settings(silent=options["mode"] in OFFLINE_MODES, console="off")
            self._run = wandb.init(
                dir=self._directory, config=self._config, settings=settings, **options
            )

        if not self._has_started:
            self._call_wandb(create_run)

    def add_tags(self, tags: Iterable[str]) -> None:
        """Append tags to the run's."""

        def update_tags() -> None:
            self._run.tags = _normalize_tags([*self._run.tags, *tags])

        self._call_wandb(update_tags)

    def log_progress(self, progress: Progress, stage: str) -> None:
        """Log one step as `loss/STAGE/STEP` and `traces/STAGE/STEP/NAME`.

        `STEP` is `progress.stage`. NaN marks a step without a loss, and is not logged.
        """
        prefix = f"{stage}/{progress.stage}".replace(" ", "_")
        values = {f"traces/{prefix}/{name}": value for name, value in progress.traces.items()}
        if not math.isnan(progress.loss):
            values[f"loss/{prefix}"] = progress.loss
        if values:
            self._call_wandb(lambda: self._run.log(values))

    def log_results(
        self, report: Report, figures: Mapping[str, Path], models: Sequence[Path]
    ) -> None:
        """Log the report's metrics and tables, and the published figure and model files."""

        def upload_results() -> None:
            images = {f"figures/{key}": wandb.Image(str(path)) for key, path in figures.items()}
            tables = {f"tables/{key}": wandb.Table(dataframe=t) for key, t in report.tables.items()}
            # wandb records an artifact's files by absolute path, so an offline run that had any
            # would not sync once it is moved. Its tables and models are the run's own files.
            if is_offline := self._run.offline:
                for key, table in tables.items():
                    table.bind_to_run(self._run, key, self._run.step)
                for model in models:
                    copy = shutil.copy(model, self._run.dir)
                    self._run.save(glob.escape(copy), base_path=self._run.dir, policy="now")
            self._run.log(report.metrics | images | tables)
            if models and not is_offline:
                artifact = wandb.Artifact("model", type="model")
                for model in models:
                    artifact.add_file(str(model))
                self._run.log_artifact(artifact)

        self._call_wandb(upload_results)

    def finish(self, exit_code: int) -> None:
        """Finish the run and stop wandb's service, even after an earlier wandb error."""
        self._is_enabled = self._run is not None
        self._call_wandb(lambda: self._run.finish(exit_code))
        # wandb's service keeps its first environment, and so the directories of its first run.
        self._is_enabled = self._has_started
        self._call_wandb(lambda: wandb.teardown())


@contextmanager
def open_tracker(
    directory: Path, config: dict[str, object], options: Mapping[str, object]
) -> Iterator[Tracker]:
    """Yield a tracker whose run is always finished, so that the jobs of a multirun never merge.

    All that wandb writes goes under `directory`, and the run itself under its "wandb".
    """
    tracker, exit_code = Tracker(directory, config, options), 1
    environment = {f"WANDB_{name}_DIR": str(directory / name.lower()) for name in ("CACHE", "DATA")}
    if options["mode"] in OFFLINE_MODES:  # wandb's error reports would still leave the machine
        environment["WANDB_ERROR_REPORTING"] = "false"
    with patch.dict(os.environ, environment):
        try:
            yield tracker
            exit_code = 0
        finally:
            tracker.finish(exit_code)
            # Its link to the service's log would dangle, and stop a copy of the directory.
            for link in directory.glob("wandb/*/logs/debug-core.log"):
                link.unlink(missing_ok=True)
            for temporary in directory.glob("wandb/*/tmp"):
                shutil.rmtree(temporary, ignore_errors=True)
