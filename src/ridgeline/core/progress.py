"""What a fit tells its caller as it goes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Progress:
    """One optimiser step: its stage, the loss per run, and the share of the fit that is done.

    `traces` has further numbers to plot against the step, such as hyperparameters, by name.
    """

    stage: str
    loss: float
    fraction: float
    traces: Mapping[str, float] = field(default_factory=dict)


Callback = Callable[[Progress], None]


def part_of(callback: Callback | None, index: int, count: int) -> Callback | None:
    """A callback for part `index` of a job of `count` equal parts."""
    if callback is None:
        return None
    return lambda step: callback(replace(step, fraction=(index + step.fraction) / count))
