"""`experiment=metamaterial`: the chapter's calibration, on measurements made from the simulator."""

from dataclasses import replace

import numpy as np
import pandas as pd
from omegaconf import DictConfig
from torch.distributions import Normal

from ridgeline.analysis.design import design
from ridgeline.cli.calibrate import log_calibration_report, run_calibration
from ridgeline.cli.config import build
from ridgeline.cli.context import RunContext
from ridgeline.core.errors import validate_positive
from ridgeline.reporting.calibration import build_calibration_report
from ridgeline.reporting.cell import plot_prior_and_posterior
from ridgeline.reporting.report import Section
from ridgeline.simulators.metamaterial import MetamaterialCell
from ridgeline.studies.cell import simulate_design, simulate_spectra

UNKNOWN = "permittivity"


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of the absolute values."""
    return float(np.mean(abs(values) ** 2) ** 0.5)


def simulate_true_cells(
    cell: MetamaterialCell, study: DictConfig, count: int, seed: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return design inputs, and the true cell's noise-free S-parameters there."""
    x = pd.DataFrame(design(cell.distribution, count, seed=seed), columns=cell.input_names)
    x[UNKNOWN] = study.permittivity
    return x.drop(columns=UNKNOWN), simulate_spectra(replace(cell, resistance=study.resistance), x)


def simulate_observations(
    cell: MetamaterialCell, study: DictConfig, seed: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return design inputs, and the true cell's S-parameters with complex Gaussian noise."""
    x, s = simulate_true_cells(cell, study, study.n_observed, seed)
    effect = compute_rms(s - simulate_spectra(cell, x.assign(**{UNKNOWN: study.permittivity})))
    noise = np.random.default_rng(seed).normal(size=(*s.shape, 2)) @ np.array([1, 1j]) / 2**0.5
    return x, s + noise * effect / validate_positive(
        study.effect_over_noise, "study.effect_over_noise"
    )


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return the calibrated model's test NRMSE."""
    cell, study, model = build(config.simulator), config.study, build(config.model)
    prior = Normal(
        float(study.prior_mean), validate_positive(study.prior_variance, "The variance") ** 0.5
    )
    with context.stage("simulation") as progress:
        runs = simulate_design(cell, study.n_train, config.seed, progress)
        observed = simulate_observations(cell, study, config.seed + 1)
        x, truth = simulate_true_cells(cell, study, study.n_test, config.seed + 2)
    with context.stage("fit") as progress:
        model.fit(*runs, cell.hz, callback=progress)
    options = {**config.calibration, "seed": config.seed}
    calibration = run_calibration(context, model, *observed, {UNKNOWN: prior}, **options)
    report = build_calibration_report(
        "Metamaterial cell", calibration, truth={UNKNOWN: study.permittivity}
    )
    if calibration.status == "ok":
        posterior_prediction, prior_prediction = (
            calibration.predict(x),
            model.estimate(x.assign(**{UNKNOWN: study.prior_mean})),
        )
        low, high, true_values = (
            np.ascontiguousarray(a).view(float) for a in (*posterior_prediction.interval(), truth)
        )
        errors = (
            compute_rms(prior_prediction - truth),
            compute_rms(posterior_prediction.mean - truth),
        )
        report.metrics |= {
            "test_nrmse": errors[1] / compute_rms(truth - truth.mean(0)),
            "coverage_95": float(np.mean((low <= true_values) & (true_values <= high))),
            "error_ratio": errors[1] / errors[0],
        }
        text = "The RMS error against the truth falls from {:.3g} at the prior's mean to {:.3g}."
        report_figure = plot_prior_and_posterior(calibration, x[:1], truth[0])
        report.sections.insert(
            2, Section("Unseen inputs", [text.format(*errors)], figures=[report_figure])
        )
    log_calibration_report(context, calibration, report)
    return report.metrics["test_nrmse"]
