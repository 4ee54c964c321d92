"""The colors, labels and axes that all figures share. They use no pyplot state."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

MODEL_COLOR, DATA_COLOR, ACCENT_COLOR, REFERENCE_COLOR = "#1f6fb2", "#222222", "#d1611d", "#888888"
SERIES_COLORS = (MODEL_COLOR, ACCENT_COLOR, "#2a9466", "#8a5bb0", "#b59a12", "#b23a5c")


def escape_label(text: str) -> str:
    """Truncate a label to 40 characters, and escape its mathtext delimiters."""
    return (text if len(text) <= 40 else text[:39] + "…").replace("$", r"\$")


def create_axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """Create a figure of the report's size with one labelled pair of axes."""
    figure = Figure(figsize=(5.2, 3.9), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=escape_label(xlabel), ylabel=escape_label(ylabel))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
