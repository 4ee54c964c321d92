"""`experiment=synthetic_quadratic`: does each method find a subspace that is known?"""

from numbers import Real

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.cli.config import build, convert_to_list
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import InputError
from ridgeline.core.progress import part_of
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.estimators.maximum_likelihood import MaximumLikelihoodGP
from ridgeline.reporting import figures
from ridgeline.reporting.report import ReportFigure, Section
from ridgeline.simulators.running import Simulated, simulate
from ridgeline.studies.comparison import (
    Case,
    Comparison,
    compute_input_basis,
    compute_subspace_distance,
    sample_inputs,
)


def _simulate_noisy_runs(
    config: DictConfig, dim: int, count: int, variance: float, stream: int = 0
) -> Simulated:
    """Runs with noise on the output and on each entry of its gradient."""
    if not isinstance(variance, Real) or not 0 <= float(variance) < np.inf:
        raise InputError(f"The noise variance is {variance!r}; it must be a number from 0.")
    simulator = build(config.simulator, active_dim=dim)
    x = sample_inputs(simulator.distribution, simulator.input_names, count, config.seed, stream)
    runs, random = (
        simulate(simulator, x, gradients=True),
        np.random.default_rng([config.seed, stream, 1]),
    )
    noise = random.normal(0, float(variance) ** 0.5, (len(x), 1 + x.shape[1]))
    return runs._replace(y=runs.y + noise[:, :1], gradients=runs.gradients + noise[:, 1:])


def _get_true_basis(config: DictConfig, dim: int) -> np.ndarray:
    return build(config.simulator, active_dim=dim).coefficients.projection.numpy()


def _compare_bic(comparison: Comparison, fitted: dict[int, SubspaceSurrogate | None]) -> None:
    """Slide 30. `fitted` has the talk's fits that the cases have made already."""
    config, curves = comparison.config, {}
    maximum_likelihood_model, dims = (
        comparison.build_models(gradients=True).get("talk"),
        convert_to_list(config.study.bic_dims),
    )
    if not isinstance(maximum_likelihood_model, MaximumLikelihoodGP) or not dims:
        return
    with comparison.context.stage("BIC", log_traces=False) as progress:
        for k, dim in enumerate(dims):
            runs = _simulate_noisy_runs(
                config, dim, config.study.n_train, config.study.noise_variance
            )
            model = fitted.get(dim) or comparison.fit_clone(
                maximum_likelihood_model, runs, part_of(progress, k, len(dims))
            )
            assert isinstance(model, MaximumLikelihoodGP) and isinstance(model.active_dim, int)
            curves[f"true dimension {dim}"] = model.bic["bic"]
            comparison.metrics[f"bic_dim/true_{dim}"] = model.active_dim
    table = pd.DataFrame(curves)
    chosen = ", ".join(f"{best} for {name}" for name, best in table.idxmax().items())
    figure = figures.plot_lines(table, "active dimension", "BIC")
    report_figure = ReportFigure(
        "bic", "BIC against the dimension", "The highest is chosen.", figure
    )
    comparison.sections.append(Section("BIC", [f"It chooses {chosen}."], figures=[report_figure]))
    comparison.tables["bic"] = table.reset_index()


def _compare_distances(
    comparison: Comparison, key: str, label: str, grid: dict[float, tuple[int, float]]
) -> None:
    """Slides 31 and 32: one true direction, and one fitted, at each (runs, noise) of the grid."""
    if not grid:
        return
    config, models, rows = comparison.config, comparison.build_models(gradients=True).values(), {}
    with comparison.context.stage(key, log_traces=False) as progress:
        for k, (value, setting) in enumerate(grid.items()):
            runs, truth = _simulate_noisy_runs(config, 1, *setting), _get_true_basis(config, 1)
            callback = part_of(progress, k, len(grid))
            fits = [comparison.fit_clone(model, runs, callback, active_dim=1) for model in models]
            rows[value] = {
                type(f).__name__: compute_subspace_distance(compute_input_basis(f, runs.x), truth)
                for f in fits
            }
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index()
    report_figure = ReportFigure(
        f"distance_{key}",
        f"Subspace distance against the {label}",
        "The sine of the angle between the true direction and the one that was found.",
        figures.plot_lines(table.clip(lower=1e-6), label, "distance (1e-6 at least)", log=True),
    )
    comparison.tables[f"distance_{key}"] = table.rename_axis(key).reset_index()
    display_table = table.rename_axis(label).reset_index().map("{:.3g}".format)
    comparison.sections.append(
        Section(report_figure.title, table=display_table, figures=[report_figure])
    )


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s largest test NRMSE over the cases."""
    study, maximum_likelihood_fits = config.study, {}
    count, variance = study.n_train, study.noise_variance
    if not convert_to_list(study.true_dims):
        raise InputError("study.true_dims needs at least one dimension.")
    comparison = Comparison(config, context)
    for dim in convert_to_list(study.true_dims):
        runs = (
            _simulate_noisy_runs(config, dim, count, variance),
            _simulate_noisy_runs(config, dim, study.n_test, variance, 1),
        )
        fits = comparison.add_case(
            Case(f"true_{dim}", f"True dimension {dim}", *runs, _get_true_basis(config, dim))
        )
        maximum_likelihood_fits[dim] = fits["talk"].model if "talk" in fits else None
    _compare_bic(comparison, maximum_likelihood_fits)
    noises = {each: (count, each) for each in convert_to_list(study.noise_variances)}
    _compare_distances(comparison, "noise", "noise variance", noises)
    sizes = {each: (each, variance) for each in convert_to_list(study.sizes)}
    _compare_distances(comparison, "runs", "number of runs", sizes)
    return comparison.log_report("Synthetic quadratic")
