"""`experiment=granular_crystal`: how scatter among the beads changes a solitary wave."""

from typing import cast

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig
from torch.distributions import Distribution, Normal, Uniform

from ridgeline.analysis.propagation import propagate
from ridgeline.cli.config import build, convert_to_list
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import InputError, format_items, validate_positive
from ridgeline.reporting.propagation import plot_density, plot_joint_density
from ridgeline.reporting.report import ReportFigure, Section, format_interval
from ridgeline.reporting.waves import build_wave_section
from ridgeline.simulators.granular import GranularChain
from ridgeline.simulators.running import Simulated, simulate
from ridgeline.studies.comparison import Case, Comparison, FitResult, sample_inputs


class _ChainCase:
    """The chain with one kind of input varied, the others at the middle of their range."""

    def __init__(
        self, config: DictConfig, chain: GranularChain, kind: str, outputs: list[str]
    ) -> None:
        self.kind, self.outputs, self._chain, self._seed = kind, outputs, chain, config.seed
        columns = [k for k, name in enumerate(chain.input_names) if name.startswith(f"{kind}_")]
        if not columns or len(set(outputs) & set(chain.output_names)) != 2:
            raise InputError(
                f"study.cases has {kind}: {outputs}. Give radius or modulus, and two of "
                f"{format_items(chain.output_names)}."
            )
        self._names = [chain.input_names[k] for k in columns]
        ranges = cast(Uniform, chain.distribution)
        self.box = Uniform(ranges.low[columns], ranges.high[columns])
        scatter = validate_positive(config.study.scatter, "study.scatter")
        self.scatter = Normal(self.box.mean, scatter * self.box.mean)

    def simulate_runs(self, distribution: Distribution, count: int, stream: int) -> Simulated:
        x = sample_inputs(distribution, self._names, count, self._seed, stream)
        nominal_inputs = self._chain.distribution.mean.expand(len(x), -1).numpy()
        all_inputs = pd.DataFrame(nominal_inputs, columns=self._chain.input_names).assign(**x)
        runs = simulate(self._chain, all_inputs)
        return runs._replace(x=x, y=runs.y[self.outputs])


def _compare_propagation(
    comparison: Comparison, case: _ChainCase, fits: dict[str, FitResult]
) -> None:
    """Slides 52 to 56, against direct simulation."""
    config, kind = comparison.config, case.kind
    study, models = config.study, {method: fit.model for method, fit in fits.items()}
    labels = {method: type(model).__name__ for method, model in models.items()}
    with comparison.context.stage(f"{kind} scatter", log_traces=False) as progress:
        direct = case.simulate_runs(case.scatter, study.n_direct, 2).y
        # The scatter fills a tiny part of the box, and may deserve runs of its own.
        local_runs = case.simulate_runs(case.scatter, study.n_local, 3)
        models["local"] = comparison.fit_clone(models["model"], local_runs, progress)
        labels["local"] = f"{len(local_runs.x)} runs in the scatter"
        results = {
            method: propagate(model, case.scatter, study.samples, seed=config.seed)
            for method, model in models.items()
        }
    rows, display_rows, report_figures = [], [], []
    by_label = {labels[method]: result for method, result in results.items()}
    tables = {method: result.table(quantiles=()) for method, result in results.items()}
    for k, name in enumerate(case.outputs, 1):
        truth = {"mean": direct[name].mean(), "std": direct[name].std()}
        half_widths = 1.96 * truth["std"] / np.sqrt([len(direct), 2 * len(direct)])
        direct_cells = (
            format_interval(v, v - c, v + c)
            for v, c in zip(truth.values(), half_widths, strict=True)
        )
        display_rows.append([name, "direct simulation", *direct_cells])
        for method, table in tables.items():
            statistics = {statistic: table.loc[name, statistic] for statistic in truth}
            cells = (format_interval(*each) for each in statistics.values())
            display_rows.append([name, labels[method], *cells])
            for statistic, each in statistics.items():
                rows.append([name, method, statistic, *each, truth[statistic]])
                error = abs(each["value"] - truth[statistic]) / truth["std"]
                comparison.metrics[f"{statistic}_error/{kind}_{k}/{method}"] = error
        figure = plot_density(name, by_label, direct=direct[name].to_numpy())
        report_figures.append(ReportFigure(f"{kind}_{k}_density", "Marginal density", "", figure))
    for method, result in results.items():
        report_figures.append(
            plot_joint_density(f"{kind}_{method}_joint", result, case.outputs, direct.to_numpy())
        )
        report_figures[-1].title += f", {labels[method]}"
    correlations = (np.corrcoef(each.T)[0, 1] for each in (results["model"].samples, direct))
    finding = (
        f"{len(results['model'].samples):,} samples against {len(direct):,} simulated chains. The "
        "outputs' correlation is {:.3f}, against {:.3f}.".format(*correlations)
    )
    table = pd.DataFrame(display_rows, columns=["output", "from", "mean", "std"])
    title = f"{100 * study.scatter:g}% scatter in {kind}"
    comparison.sections.append(Section(title, [finding], table, report_figures))
    columns = ["output", "method", "statistic", "value", "low", "high", "direct"]
    comparison.tables[f"propagation_{kind}"] = pd.DataFrame(rows, columns=columns)


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s largest test NRMSE over the cases."""
    study, chain = config.study, build(config.simulator)
    cases = [
        _ChainCase(config, chain, kind, convert_to_list(each)) for kind, each in study.cases.items()
    ]
    if not cases:
        raise InputError("study.cases needs at least one case.")
    comparison = Comparison(config, context)
    x = sample_inputs(chain.distribution, chain.input_names, 5, config.seed, 0)
    wave = chain.wave(torch.tensor(x.to_numpy()[:1], device="cpu"))
    comparison.sections.append(build_wave_section(wave, chain.probes))
    for case in cases:
        train, test = (
            case.simulate_runs(case.box, study.n_train, 0),
            case.simulate_runs(case.box, study.n_test, 1),
        )
        fits = comparison.add_case(Case(case.kind, f"Each bead's {case.kind}", train, test))
        _compare_propagation(comparison, case, fits)
    return comparison.log_report("Granular crystal")
