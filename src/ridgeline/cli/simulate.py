"""`task=simulate`: from a design to a table of runs, ready to fit."""

from pathlib import Path

import pandas as pd
from omegaconf import DictConfig

from ridgeline.cli.config import build_simulator, convert_config_value, read_data_table
from ridgeline.cli.context import show_progress
from ridgeline.cli.jobs import open_job_directory
from ridgeline.core.arrays import Columns
from ridgeline.core.errors import SimulationError
from ridgeline.io.input_selection import describe_columns, is_named_identifier
from ridgeline.io.tables import write_table
from ridgeline.simulators.running import Simulated, simulate


def _write_runs(runs: Simulated, file: Path) -> None:
    y = runs.y.rename(columns=lambda name: f"output_{name}" if name in runs.x else name)
    gradient_tables = [] if runs.gradients is None else [runs.gradients.add_prefix("gradient_")]
    write_table(pd.concat([runs.x, y, *gradient_tables], axis="columns"), file)


def simulate_table(config: DictConfig) -> None:
    """Run `task=simulate`, which writes `runs.csv`.

    Raises:
        SimulationError: If a run failed. The finished runs are published first.
    """
    table, selection = (
        read_data_table(config.data, "the design"),
        convert_config_value(config.data.inputs),
    )
    simulator, settings = build_simulator(config)
    if (names := getattr(simulator, "input_names", None)) is not None:
        x = table.read_columns(Columns(names, named=True), selection)
    else:
        names = table.select(selection)
        if selection is None:
            names = [n for n in names if table.is_numeric(n) and not is_named_identifier(table, n)]
        x = table.numbers(names)
    options = {"gradients": config.gradients, "batch_size": config.batch_size}
    with open_job_directory(config, ["runs.csv"]) as directory:
        path, failure = directory.path / "runs.csv", None
        try:
            with show_progress("simulation") as progress:
                cache = settings if config.cache else False
                runs = simulate(simulator, x, **options, cache=cache, callback=progress)
        except SimulationError as error:
            if not error.finished.y.notna().any(axis=None):
                raise
            runs, failure = error.finished, error
        _write_runs(runs, directory.staging / "runs.csv")
        notes = [describe_columns("Inputs", x), *table.notes, *directory.publish()]
    print(*notes, sep="\n")
    if failure:
        raise SimulationError(f"{failure} The finished runs are in {path}.") from failure
    print(f"Wrote {len(x):,} runs, {runs.cached:,} of them from the cache, to {path}")
