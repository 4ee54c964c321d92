"""`RunContext`: the progress display, output directory and wandb run of one job."""

import json
import platform
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol, SupportsFloat, cast

import pandas as pd
import rich.box
import rich.console
import rich.progress
import rich.table
from omegaconf import DictConfig, OmegaConf

from ridgeline.cli.config import convert_to_list
from ridgeline.cli.jobs import open_job_directory
from ridgeline.cli.output_directory import OutputDirectory
from ridgeline.cli.run_names import build_tracking_options
from ridgeline.core.errors import InputError
from ridgeline.core.model_file import MODEL_FILE_NAME
from ridgeline.core.progress import Callback, Progress
from ridgeline.io.tables import write_table
from ridgeline.reporting.report import Figure, Report, ReportFigure, Section
from ridgeline.reporting.tracking import Tracker, open_tracker

_LIBRARIES = ("ridgeline", "torch", "gpytorch", "geoopt", "numpy", "hydra-core")
_COLUMNS = (*rich.progress.Progress.get_default_columns()[:3], rich.progress.TimeElapsedColumn())
_PRODUCTS = (MODEL_FILE_NAME, "metrics.json", "report.html", "config.yaml", "figures", "tables")


class Saveable(Protocol):
    """A surrogate, a calibration, a rational fit, or any other object that writes one file."""

    def save(self, path: Path, /) -> object: ...


@contextmanager
def show_progress(name: str) -> Iterator[Callback]:
    """Display a progress bar on stderr, and yield the callback that advances it."""
    with rich.progress.Progress(*_COLUMNS, console=rich.console.Console(stderr=True)) as bar:
        task = bar.add_task(f"{name:20}", total=1.0)
        yield lambda progress: bar.update(task, completed=progress.fraction)
        bar.update(task, completed=1.0)


class RunContext:
    """The second argument of `run_experiment(config, context)`. It collects a job's results.

    The command creates it, and holds the output directory's lock while the function runs. Results
    are staged, and published together when the function returns. If it raises first, the output
    directory is unchanged.
    """

    def __init__(
        self, directory: OutputDirectory, settings: Mapping[str, Any], tracker: Tracker
    ) -> None:
        self._directory, self._tracker = directory, tracker
        self._settings_yaml = OmegaConf.to_yaml(settings)
        self._title: str = settings["task"]["name"]
        self._report: Report | None = None
        self._metrics: dict[str, float] = {}
        self._tables: dict[str, pd.DataFrame] = {}
        self._figures: dict[str, ReportFigure] = {}
        self._notes: list[str] = []
        self._model_classes: dict[str, str] = {}  # by file name

    @property
    def output_directory(self) -> Path:
        """Where the results appear on publication. Write to `staging_directory` instead."""
        return self._directory.path

    @property
    def staging_directory(self) -> Path:
        """A directory whose files are published with the other results."""
        self._require_unpublished()
        return self._directory.staging

    @property
    def checkpoint_directory(self) -> Path:
        """A path that survives a failure or a kill, and is removed after publication.

        The directory does not exist until you create it.
        """
        return self._directory.checkpoints

    @property
    def metrics(self) -> dict[str, float]:
        """A copy of the metrics logged so far."""
        return dict(self._metrics)

    @property
    def is_published(self) -> bool:
        """Whether the results are in `output_directory`."""
        return self._directory.is_published

    @contextmanager
    def stage(self, name: str, *, log_traces: bool = True) -> Iterator[Callback]:
        """Show a progress bar for a `with` block, and add its duration to `NAME_seconds`.

        Args:
            name: The label of the bar, and part of the stage's wandb keys.
            log_traces: Whether to send each `Progress`'s loss and traces to wandb.

        Yields:
            A function of a `Progress`, to pass as `callback=` or to call directly.
        """
        self._require_unpublished()
        self._tracker.start()
        start_time = time.perf_counter()
        with show_progress(name) as update_bar:

            def report_progress(progress: Progress) -> None:
                update_bar(progress)
                if log_traces:
                    self._tracker.log_progress(progress, name)

            yield report_progress
        key = f"{name}_seconds".replace(" ", "_")
        self._metrics[key] = self._metrics.get(key, 0.0) + time.perf_counter() - start_time

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add scalars to `metrics.json` and the wandb summary. A repeated name is replaced.

        Raises:
            InputError: If a value is not a real scalar.
        """
        self._require_unpublished()
        for name, value in metrics.items():
            try:
                self._metrics[str(name)] = value if isinstance(value, int) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"Metric {name!r} must be a real scalar; got {value!r}.") from None

    def log_table(self, name: str, table: pd.DataFrame) -> None:
        """Add a table as `tables/NAME.csv` and in wandb. A named index becomes a column."""
        self._require_unpublished()
        has_named_index = any(level is not None for level in table.index.names)
        self._tables[_validate_name(name)] = table.reset_index(drop=not has_named_index)

    def log_figure(self, name: str, figure: Figure, caption: str = "") -> None:
        """Add a matplotlib figure, as it is now, as `figures/NAME.png`, in the report and wandb."""
        self._require_unpublished()
        entry = self._figures[name] = ReportFigure(_validate_name(name), name, caption, figure)
        _ = entry.png  # cached, so the caller may reuse or close the figure

    def log_model(self, model: Saveable, name: str = MODEL_FILE_NAME) -> None:
        """Save a model under the relative path `name`, and add it to the wandb run.

        Raises:
            InputError: If `name` is outside the output directory.
        """
        path = (self.staging_directory / name).resolve()
        if not path.parent.is_relative_to(self.staging_directory.resolve()):
            raise InputError(f"name must be a path inside the output directory; got {name!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
        self._model_classes[name] = type(model).__name__

    def log_note(self, text: str) -> None:
        """Add a paragraph to the report's summary, which is also printed."""
        self._require_unpublished()
        self._notes.append(text)

    def log_report(self, report: Report, notes: Sequence[str] = ()) -> None:
        """Use a built-in task's report in place of the default one, and log its contents."""
        self.log_metrics(report.metrics)
        self._report = report
        self._tables |= report.tables
        self._notes += notes

    def publish(self) -> None:
        """Publish the results now, for example before raising an error about them.

        It moves them to `output_directory`, prints the summary, and then logs to wandb, so that
        a wandb failure loses nothing.

        Raises:
            InputError: If they are published already.
        """
        staging, report = self.staging_directory, self._build_report()
        texts = {
            "config.yaml": self._settings_yaml,
            "report.html": report.render_html(self._settings_yaml),
            "metrics.json": json.dumps(report.metrics, indent=2) + "\n",
        }
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8")
        for key, table in report.tables.items():
            (staging / "tables").mkdir(exist_ok=True)
            write_table(table, staging / "tables" / f"{key}.csv")
        figure_paths = {}
        for figure in report.figures:
            (staging / "figures").mkdir(exist_ok=True)
            (staging / "figures" / f"{figure.key}.png").write_bytes(figure.png)
            figure_paths[figure.key] = self.output_directory / "figures" / f"{figure.key}.png"
        report.sections[0].paragraphs += self._directory.publish()
        _print_summary(report, self.output_directory)
        self._tracker.start()
        self._tracker.add_tags(f"model:{name}" for name in self._model_classes.values())
        model_paths = [self.output_directory / name for name in self._model_classes]
        self._tracker.log_results(report, figure_paths, model_paths)

    def _build_report(self) -> Report:
        if self._report is None:
            rows = [(name, f"{value:.4g}") for name, value in self._metrics.items()]
            table = pd.DataFrame(rows, columns=["metric", "value"]) if rows else None
            title, sections = self._title, [Section("Summary", table=table)]
        else:
            title, sections = self._report.title, list(self._report.sections)
        paragraphs = sections[0].paragraphs
        paragraphs += [note for note in self._notes if note not in paragraphs]
        if self._figures:
            sections.append(Section("Figures", figures=list(self._figures.values())))
        return Report(title, sections, self._tables, self._metrics)

    def _require_unpublished(self) -> None:
        if self.is_published:
            raise InputError("The results are published already; call context.publish() last.")


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .=+-]*", name):
        raise InputError(
            f"name must be a file name of letters, digits, spaces and '_.=+-'; got {name!r}."
        )
    return name


def _print_summary(report: Report, directory: Path) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    overview, *sections = report.sections
    if overview.table is not None:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        for name in overview.table.columns:
            table.add_column(name, overflow="fold")
        for row in overview.table.to_numpy():
            table.add_row(*row)
        console.print(table)
    findings = [
        f"{section.title}: {section.paragraphs[0]}" for section in sections if section.paragraphs
    ]
    for line in [*findings, *overview.paragraphs, f"Report: {directory / 'report.html'}"]:
        console.print(line, soft_wrap=True)


@contextmanager
def open_run_context(config: DictConfig) -> Iterator[tuple[RunContext, OutputDirectory]]:
    """Lock the current job's output directory, and yield its context and that directory."""
    settings = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    settings["versions"] = {name: version(name) for name in _LIBRARIES}
    settings["versions"]["python"] = platform.python_version()
    products = [*_PRODUCTS, *convert_to_list(config.task.get("products"))]
    with open_job_directory(config, products) as directory:
        try:
            options = build_tracking_options(config)
            with open_tracker(directory.scratch, settings, options) as tracker:
                yield RunContext(directory, settings, tracker), directory
        finally:
            if directory.is_published and (directory.scratch / "wandb").is_dir():
                directory.append(directory.scratch / "wandb")
