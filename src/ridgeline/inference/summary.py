"""What a fit found for one output, in the user's terms."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ridgeline.core.errors import format_items

# Past this error, as a fraction of the output's spread, a surrogate is little better than the mean.
POOR_ERROR = 0.9


@dataclass(frozen=True)
class OutputSummary:
    """The active subspace, transform and status of one output.

    Errors are RMSE over the output's spread, estimated by leave-one-out inside the fit. They rank
    dimensions well but lean optimistic; `ridgeline.validate` measures the error to quote.
    """

    name: str
    status: Literal["ok", "poor", "constant"]
    runs: int
    failed_runs: list[int]
    outliers: list[int]
    active_dim: int
    low_dimensional: bool
    bend: float
    members: list[tuple[int, float]]  # each one's number of directions, and its weight
    error: float
    error_limit: float
    error_by_dim: dict[int, float]  # with only that many directions known
    directions: np.ndarray  # (D, k): the leading directions, active or not
    activity: np.ndarray  # (k,): their fractions of the mean squared gradient

    @property
    def transform(self) -> str:
        """The output transform in words."""
        if abs(self.bend) < 0.1:
            return "none"
        end = "small" if self.bend > 0 else "large"
        return f"logarithmic, {np.exp(abs(self.bend)):.3g} times finer at {end} values"

    @property
    def finding(self) -> str:
        """One sentence on the structure."""
        if self.status == "constant":
            return "The output is the same in every run."
        if self.status == "poor":
            return (
                "These runs predict it little better than its mean, and show no low-dimensional "
                "structure. Add runs, or look for a missing input."
            )
        if not self.low_dimensional:
            return "No low-dimensional structure was found; the model uses all inputs."
        inputs = len(self.directions)
        if self.active_dim == 1:
            return f"1 active direction among {inputs} input{'s' * (inputs > 1)}."
        return (
            f"{self.active_dim} active directions among {inputs} inputs; the first carries "
            f"{self.activity[0]:.1%} of the activity."
        )

    def __repr__(self) -> str:
        failed = (
            f" Failed runs left out: {format_items(self.failed_runs)}." if self.failed_runs else ""
        )
        failed += f" Outliers left out: {format_items(self.outliers)}." if self.outliers else ""
        return (
            f"{self.name} ({self.status}, {self.runs} runs): {self.finding} "
            f"Transform: {self.transform}.{failed}"
        )
