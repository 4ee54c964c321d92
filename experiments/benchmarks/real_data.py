"""Ten public sets of simulation runs. docs/benchmarks.md says where each comes from."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ridgeline.io.runs import select_runs
from ridgeline.io.tables import read_table

# Name: the file of inputs and its columns, the file of outputs and its columns, training runs.
# Several output columns are noisy replicas, and are averaged.
_SETS = {
    "elliptic_long": ("elliptic_long/X.npy", "*", "elliptic_long/Y.npy", "0", 240),
    "elliptic_short": ("elliptic_short/X.npy", "*", "elliptic_short/Y.npy", "0", 240),
    "granular": ("granular/X.npy", "*", "granular/Y.npy", "0", 400),
    "onera_lift": ("aerofoils/ONERA-M6.txt", "x*", None, "Lift", 200),
    "onera_drag": ("aerofoils/ONERA-M6.txt", "x*", None, "Drag", 200),
    "naca_lift": ("aerofoils/NACA0012.txt", "x*", None, "Lift", 200),
    "naca_drag": ("aerofoils/NACA0012.txt", "x*", None, "Drag", 200),
    "hiv": ("hiv/inputs.csv", None, "hiv/outputs.csv", "20", 200),
    "stomata": ("stomata/inputs.txt", "*", "stomata/monthly_resistance.txt", "May", 200),
    "epoxy": ("epoxy/epoxy_inputs.csv", "*", "epoxy/epoxy_E11_output.csv", "*", 400),
}


def data_sets(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray, int]]:
    """Each set's name, inputs, output and number of training runs."""
    for name, (x_file, inputs, y_file, outputs, count) in _SETS.items():
        results = read_table(folder / y_file) if y_file else None
        table = read_table(folder / x_file)
        runs = select_runs(table, inputs=inputs, outputs=outputs, outputs_table=results)
        yield name, runs.x.to_numpy(), runs.y.to_numpy().mean(1), count
