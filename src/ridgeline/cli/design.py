"""`task=design`: from an inputs table to a table of runs to simulate."""

import torch
from omegaconf import DictConfig

from ridgeline.analysis.design import design
from ridgeline.cli.config import build_simulator, get_table_format, load_saved_model
from ridgeline.cli.distributions import load_distribution
from ridgeline.cli.jobs import open_job_directory
from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, format_items
from ridgeline.io.inputs_table import read_inputs
from ridgeline.io.tables import write_table


def write_design(config: DictConfig) -> None:
    """Run `task=design`, which writes `design.csv`."""
    if config.over not in ("bounds", "distributions"):
        raise InputError(f"over is {config.over!r}; it must be bounds or distributions.")
    model, columns = None, None
    if config.model_path is not None:
        columns = (model := load_saved_model(config)).inputs_
    elif config.simulator._target_ is not None:
        names = getattr(build_simulator(config)[0], "input_names", None)
        columns = None if names is None else Columns(names, True)
    dependent = model.domain.dependent_names if model else []
    inputs = load_distribution(config, columns, dependent, bounds=config.over == "bounds")
    with open_job_directory(config, ["design.csv"]) as directory:
        runs = design(inputs, config.count, method=config.method, seed=config.seed)
        if model and (omitted := [name for name in dependent if name not in runs]):
            runs = runs.reindex(columns=model.inputs_.names, fill_value=0.0)
            runs[:] = model.domain.apply_ties(
                torch.from_numpy(runs.to_numpy(copy=True)), omitted
            ).numpy()
        write_table(runs, directory.staging / "design.csv")
        notes = directory.publish()
    if bounded := [
        name for name, each in dict(inputs.marginals).items() if isinstance(each, tuple)
    ]:
        notes.append(f"Spread evenly from low to high: {format_items(bounded)}.")
    rows = read_inputs(str(config.inputs), columns, get_table_format(config.data))
    if units := [f"{name} in {row.unit}" for name, row in rows.items() if row.unit]:
        notes.append(f"Units: {', '.join(units)}.")
    path = directory.path / "design.csv"
    print(*notes, f"Wrote {len(runs):,} runs of {runs.shape[1]} inputs to {path}", sep="\n")
