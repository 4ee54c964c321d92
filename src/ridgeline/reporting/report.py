"""A report's contents, and its rendering as one HTML file that needs no other."""

import base64
import io
import math
from dataclasses import dataclass, field
from functools import cached_property

import jinja2
import pandas as pd
from matplotlib.figure import Figure as Figure

MAX_PLOTTED_OUTPUTS = 24  # outputs


@dataclass
class ReportFigure:
    """A figure. `key` is safe as a file name and stable from run to run."""

    key: str
    title: str
    caption: str
    figure: Figure
    wide: bool = False

    @cached_property
    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()


@dataclass
class Section:
    """One heading of a report, with its text, a table of strings and its figures."""

    title: str
    paragraphs: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    figures: list[ReportFigure] = field(default_factory=list)
    columns: int = 2  # of figures


@dataclass
class Report:
    """Everything that a run has to show. `tables` are written as files, by name."""

    title: str
    sections: list[Section]
    tables: dict[str, pd.DataFrame]
    metrics: dict[str, float]

    @property
    def figures(self) -> list[ReportFigure]:
        return [figure for section in self.sections for figure in section.figures]

    def render_html(self, configuration: str) -> str:
        """Render a self-contained page, with the YAML `configuration` at its end."""
        loader = jinja2.PackageLoader("ridgeline.reporting", ".")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
        template = environment.get_template("report.html.jinja")
        return template.render(report=self, configuration=configuration)


def format_interval_values(value: float, low: float, high: float) -> list[str]:
    """Format a value and its bounds with enough digits to distinguish them."""
    size, width = max(abs(low), abs(high)), high - low
    digits = 3 + min(9, int(math.log10(size / width))) if 0 < width < size else 3
    return [f"{each:.{digits if width else 6}g}" for each in (value, low, high)]


def format_interval(value: float, low: float, high: float) -> str:
    """Format a value and its bounds as "value (low to high)"."""
    return "{} ({} to {})".format(*format_interval_values(value, low, high))
