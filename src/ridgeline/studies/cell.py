"""Runs of the metamaterial cell, for the studies that share them."""

import numpy as np
import pandas as pd

from ridgeline.analysis.design import design
from ridgeline.core.progress import Callback
from ridgeline.simulators.metamaterial import MetamaterialCell
from ridgeline.simulators.running import simulate


def simulate_spectra(
    cell: MetamaterialCell, x: pd.DataFrame, callback: Callback | None = None
) -> np.ndarray:
    """Return the S-parameters at `x`, of shape (n, F, 2, 2)."""
    return cell.spectra(simulate(cell, x, callback=callback).y)


def simulate_design(
    cell: MetamaterialCell, count: int, seed: int, callback: Callback | None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a Latin hypercube of `count` runs over the cell's ranges, and its S-parameters."""
    x = pd.DataFrame(
        np.asarray(design(cell.distribution, count, seed=seed)), columns=cell.input_names
    )
    return x, simulate_spectra(cell, x, callback)
