"""`experiment=inverse_design`: a cell that meets a mask at the best yield, with a check."""

import numpy as np
import torch
from omegaconf import DictConfig
from torch.distributions import Normal

from ridgeline.analysis.design import design
from ridgeline.analysis.optimization import optimize
from ridgeline.analysis.specification import Specification, estimate_yield
from ridgeline.cli.config import build, convert_config_value
from ridgeline.cli.context import RunContext
from ridgeline.reporting.decisions import build_optimum_report, plot_masks
from ridgeline.reporting.report import Section
from ridgeline.studies.cell import simulate_design, simulate_spectra


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return the best design's simulated yield."""
    cell, study, model = build(config.simulator), config.study, build(config.model)
    mask, bounds = (
        Specification(convert_config_value(study.mask)),
        convert_config_value(study.bounds),
    )
    scatter = {name: Normal(0.0, float(study.scatter[name])) for name in cell.input_names}
    with context.stage("simulation") as progress:
        runs = simulate_design(cell, study.n_train, config.seed, progress)
    with context.stage("fit") as progress:
        model.fit(*runs, cell.hz, callback=progress)
    context.log_model(model)
    with context.stage("optimisation"):
        best = optimize(
            model, bounds, mask, tolerances=scatter, count=study.count, seed=config.seed
        )
    parts = design(scatter, study.n_check, seed=config.seed + 1) + best.x.iloc[0]
    with context.stage("check") as progress:
        simulated = torch.as_tensor(simulate_spectra(cell, parts, progress), device=model.device_)
    simulated_yield = float((mask.margins(model)(simulated) >= 0).all(1).double().mean())
    surrogate_yield = estimate_yield(model, parts, mask, seed=config.seed)
    report = build_optimum_report(best, cell.input_names, "the yield")
    text = (
        f"Of {len(parts)} parts round the best design, {simulated_yield:.1%} pass in the "
        f"simulator and {surrogate_yield.value:.1%} in the surrogate."
    )
    report.sections.append(
        Section("Check", [text], figures=list(plot_masks(model, np.asarray(parts), mask)))
    )
    report.metrics |= {"simulated_yield": simulated_yield, "surrogate_yield": surrogate_yield.value}
    context.log_report(report)
    return simulated_yield
