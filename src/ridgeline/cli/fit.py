"""`task=fit`: from a table of runs to a saved, validated surrogate and its report."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.splits import splits
from ridgeline.analysis.validation import evaluate, validate
from ridgeline.cli.config import build, load_runs, require_setting
from ridgeline.cli.context import RunContext
from ridgeline.cli.curves import fit_curves
from ridgeline.cli.model_selection import has_curve_outputs
from ridgeline.core.errors import FitError, InputError, format_items, validate_integer
from ridgeline.core.randomness import validate_seed
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.io.inputs_table import inputs_template
from ridgeline.io.runs import Runs
from ridgeline.reporting.fit import build_fit_report, describe_ties


def _describe_runs(runs: Runs) -> Iterator[str]:
    for name, rows in runs.failed.items():
        yield (
            f"Failed runs left out for {name}: rows {format_items(rows, 20)} "
            "(tables/failed_runs.csv)."
        )
    yield from runs.notes
    if constant := list(runs.x.columns[runs.x.nunique() == 1]):
        yield f"These inputs never vary, so other values are refused: {format_items(constant)}."


def fit_table(config: DictConfig, context: RunContext) -> float | None:
    """Run `task=fit`, and return the test NRMSE.

    Raises:
        FitError: If a Bayesian model's chains did not converge. The results are published first.
    """
    data = config.data
    path = require_setting(data.path, "data.path", "the table of runs")
    model = build(config.model)
    if has_curve_outputs(data) or isinstance(model, FunctionalSurrogate):
        if data.n_train is not None:
            raise InputError("data.n_train is for scalar outputs. Use validation.test_fraction.")
        return fit_curves(config, context, model)
    runs = load_runs(data)
    x, y, gradients, test = runs.x, runs.y, runs.gradients, None
    if data.n_train is not None:
        # The seed alone orders the runs, so every model gets the same split.
        order = np.random.default_rng(validate_seed(config.seed)).permutation(len(x))
        train, test_indices = np.split(
            order, [validate_integer(data.n_train, "data.n_train", maximum=len(x) - 2)]
        )
        test, x, y = (x.iloc[test_indices], y.iloc[test_indices]), x.iloc[train], y.iloc[train]
        gradients = None if gradients is None else gradients[train]
    if test is None:  # validate these settings before the expensive fit
        splits(x.to_numpy(), **config.validation, seed=config.seed)
    if getattr(model, "checkpoints", "") is None:
        model.checkpoints = context.checkpoint_directory
    with context.stage("fit") as progress:
        model.fit(x, y.squeeze("columns"), gradients=gradients, callback=progress)
    with context.stage("validation", log_traces=False) as progress:
        options = {"gradients": gradients, "seed": config.seed, **config.validation}
        validation = (
            validate(model, x, y, **options, callback=progress)
            if test is None
            else evaluate(model, (x, y), test)
        )
    context.log_model(model)
    title = f"Surrogate of {Path(path).name}"
    report = build_fit_report(
        title, model, x, y, validation, [*_describe_runs(runs), *describe_ties(model)]
    )
    failed = [(name, row) for name, rows in runs.failed.items() for row in rows]
    report.tables["failed_runs"] = pd.DataFrame(failed, columns=["output", "row"])
    report.tables["inputs"] = inputs_template(x)
    report.metrics["failed_runs"] = len({row for _, row in failed})
    context.log_report(report)
    if getattr(model, "status", "ok") != "ok":
        context.publish()
        raise FitError("The chains did not converge. Raise model.warmup and model.draws.")
    return report.metrics.get("test_nrmse")  # absent if every output is constant
