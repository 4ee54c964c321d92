"""`experiment=elliptic_pde`: a hundred inputs, of which about one direction matters."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.cli.config import build, convert_to_list
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import InputError, validate_probability
from ridgeline.core.progress import part_of
from ridgeline.core.randomness import validate_seed
from ridgeline.io.runs import select_runs
from ridgeline.io.tables import read_table
from ridgeline.simulators.running import Simulated, simulate
from ridgeline.studies.comparison import Case, Comparison, sample_inputs


def _simulate_cases(config: DictConfig, context: RunContext) -> Iterator[Case]:
    study = config.study
    if not convert_to_list(study.correlation_lengths):
        raise InputError("study.correlation_lengths needs at least one length.")
    for length in convert_to_list(study.correlation_lengths):
        simulator, runs = build(config.simulator, correlation_length=length), []
        with context.stage(key := f"length_{length:g}") as progress:
            for k, count in enumerate((study.n_train, study.n_test)):
                x = sample_inputs(
                    simulator.distribution, simulator.input_names, count, config.seed, k
                )
                runs.append(
                    simulate(simulator, x, gradients=True, callback=part_of(progress, k, 2))
                )
        yield Case(key, f"Correlation length {length:g}", runs[0], runs[1])


def _load_cases(config: DictConfig) -> Iterator[Case]:
    """Load X.npy, Y.npy and G.npy from `data.path`, or from each elliptic_* directory in it."""
    path = Path(str(config.data.path)).expanduser()
    directories = [
        each for each in (path, *sorted(path.glob("elliptic_*"))) if (each / "X.npy").exists()
    ]
    if not directories:
        raise InputError(f"Neither {path} nor an elliptic_* directory in it holds X.npy.")
    for directory in directories:
        inputs, outputs, gradient_table = (read_table(directory / f"{name}.npy") for name in "XYG")
        runs = select_runs(
            inputs, inputs=None, outputs="0", outputs_table=outputs, gradients_table=gradient_table
        )
        x, y = runs.x.add_prefix("x"), runs.y.set_axis(["y"], axis="columns")
        gradients = pd.DataFrame(np.asarray(runs.gradients)[:, 0], x.index, x.columns)
        rank = np.random.default_rng(validate_seed(config.seed)).permutation(len(x))
        is_test = rank < max(
            2, validate_probability(config.study.test_fraction, "study.test_fraction") * len(x)
        )
        train, test = (Simulated(x[k], y[k], gradients[k], 0) for k in (~is_test, is_test))
        yield Case(name := directory.resolve().name, f"Stored runs: {name}", train, test)


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s largest test NRMSE over the cases."""
    comparison = Comparison(config, context)
    for case in (
        _simulate_cases(config, context) if config.data.path is None else _load_cases(config)
    ):
        comparison.add_case(case)
    return comparison.log_report("Elliptic PDE")
