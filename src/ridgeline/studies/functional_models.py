"""`experiment=functional_models`: the chapter's four models on the metamaterial cell."""

import time

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from ridgeline.analysis.curve_validation import CurveValidation, evaluate_curves
from ridgeline.cli.config import build
from ridgeline.cli.context import RunContext
from ridgeline.core.model_file import MODEL_FILE_NAME
from ridgeline.estimators.functional.base import FunctionalSurrogate
from ridgeline.estimators.functional.classical import QuasiPhysicalSurrogate
from ridgeline.reporting import cell as cell_figures
from ridgeline.reporting.curves import get_curve_metrics, plot_test_curves
from ridgeline.reporting.report import Report, Section
from ridgeline.simulators.metamaterial import effective_permittivity
from ridgeline.studies.cell import simulate_design

type _Runs = tuple[pd.DataFrame, np.ndarray]


def _fit_models(
    config: DictConfig, context: RunContext, hz: np.ndarray, target: str, train: _Runs, test: _Runs
) -> dict[str, tuple[FunctionalSurrogate, float, CurveValidation]]:
    fitted = {}
    for name, node in {"default": config.model, **config.compare}.items():
        model = build(node)
        if target == "permittivity" or not isinstance(model, QuasiPhysicalSurrogate):
            start = time.perf_counter()
            with context.stage(f"{name} {target}") as progress:
                model.fit(*train, hz, callback=progress)
            fitted[name] = model, time.perf_counter() - start, evaluate_curves(model, train, *test)
    return fitted


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s test NRMSE on the S-parameters."""
    cell, study = build(config.simulator), config.study
    with context.stage("simulation") as progress:
        train = simulate_design(cell, study.n_train, config.seed, progress)
        test = simulate_design(cell, study.n_test, config.seed + 1, progress)
    retrieved = [(x, effective_permittivity(cell.hz, s, cell.thickness)) for x, s in (train, test)]
    fitted = {
        "s": _fit_models(config, context, cell.hz, "s", train, test),
        "permittivity": _fit_models(config, context, cell.hz, "permittivity", *retrieved),
    }
    rows: list[dict[str, object]] = [
        {"response": target, "model": name, **get_curve_metrics(validation), "seconds": seconds}
        for target, models in fitted.items()
        for name, (_, seconds, validation) in models.items()
    ]
    table, (default, _, validation) = pd.DataFrame(rows), fitted["s"]["default"]
    context.log_model(default, MODEL_FILE_NAME)
    display_table = table.drop(columns="linear_nrmse").map(
        lambda v: v if isinstance(v, str) else f"{v:.3g}"
    )
    sections = [
        Section(
            "Summary",
            [f"Each is fitted on {study.n_train} runs, and tested on {study.n_test} others."],
            display_table,
        )
    ]
    sections.append(
        Section("Figure 1: the cell", figures=[cell_figures.plot_phase_against_width(cell)])
    )
    if result := fitted["permittivity"].get("quasi_physical"):
        quasi_physical_figures = [
            cell_figures.plot_parameter_surface("resonance_surface", result[0], "resonance1"),
            cell_figures.plot_permittivity(result[0], *retrieved[1]),
        ]
        sections.append(
            Section("Figure 2: the quasi-physical model", figures=quasi_physical_figures)
        )
    tables = {"comparison": table}
    if result := fitted["s"].get("two_stage"):
        fit = result[0].to_rational(test[0][:1])
        tables["circuit"] = fit.circuit().elements
        two_stage_figures = [
            cell_figures.plot_fitted_run(fit, test[1][0]),
            cell_figures.plot_circuit(fit),
            cell_figures.plot_parameter_surface("element_surface", result[0], "tuning2"),
        ]
        sections.append(Section("Figure 3: the two-stage model", figures=two_stage_figures))
    for name, (model, _, model_validation) in fitted["s"].items():
        sections.append(
            Section(
                f"Predicted and simulated: {name}",
                figures=list(plot_test_curves(model, model_validation, f"{name}_"))[::2],
            )
        )
    metrics = get_curve_metrics(validation)
    for row in table.to_dict("records"):
        metrics |= {
            f"{key}/{row['model']}/{row['response']}": row[key]
            for key in get_curve_metrics(validation)
        }
    context.log_report(Report("Functional models", sections, tables, metrics))
    return metrics["test_nrmse"]
