"""What the studies of the active-subspace talk share: cases, and every method fitted on each."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from omegaconf import DictConfig
from sklearn.base import clone
from torch.distributions import Distribution

from ridgeline.analysis.inputs import Inputs, source_for
from ridgeline.analysis.splits import Validation
from ridgeline.analysis.validation import evaluate
from ridgeline.cli.config import build, convert_to_list
from ridgeline.cli.context import RunContext
from ridgeline.core.arrays import Columns
from ridgeline.core.errors import InputError, validate_integer
from ridgeline.core.model_file import MODEL_FILE_NAME
from ridgeline.core.progress import Callback, part_of
from ridgeline.core.randomness import validate_seed
from ridgeline.estimators.base import SubspaceSurrogate
from ridgeline.reporting import figures
from ridgeline.reporting.report import Report, ReportFigure, Section
from ridgeline.reporting.responses import plot_dimension_selection, plot_responses, plot_validation
from ridgeline.simulators.running import Simulated


@dataclass(frozen=True)
class Case:
    """Runs to fit and runs to test on. `truth` (D, d) is the true subspace, if that is known."""

    key: str
    title: str
    train: Simulated
    test: Simulated
    truth: np.ndarray | None = None


class FitResult(NamedTuple):
    """One method's fitted model on one case, with its test scores and fitting time."""

    model: SubspaceSurrogate
    validation: Validation
    seconds: float


def sample_inputs(
    distribution: Distribution | Sequence[Distribution] | Inputs,
    names: list[str],
    count: int,
    seed: int,
    stream: int,
) -> pd.DataFrame:
    """Sample inputs. A stream's first rows do not depend on `count`, so they stay cached."""
    count = validate_integer(count, "A study's number of runs", minimum=5, maximum=100_000)
    stream_seed = int(np.random.default_rng([validate_seed(seed), stream]).integers(2**62))
    (x,) = source_for(distribution, Columns(names, named=True)).chunks(count, count, stream_seed)
    return pd.DataFrame(x.numpy(), columns=names)


def compute_input_basis(model: SubspaceSurrogate, x: pd.DataFrame) -> np.ndarray:
    """Return an orthonormal basis for the raw inputs; `projection` is for standardised ones."""
    return np.linalg.qr(model.projection / x.std().to_numpy()[:, None])[0]


def compute_subspace_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the sine of the largest principal angle between two orthonormal bases."""
    small, large = sorted((first, second), key=lambda basis: basis.shape[1])
    return float(np.linalg.norm(small - large @ (large.T @ small), 2))


@dataclass
class Comparison:
    """The launch's `model`, and those under `compare`, on one case after another."""

    config: DictConfig
    context: RunContext
    sections: list[Section] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    _scores: list[dict[str, object]] = field(default_factory=list)

    def build_models(self, *, gradients: bool) -> dict[str, SubspaceSurrogate]:
        """Build each method's model, omitting comparisons that need unavailable gradients."""
        main = build(self.config.model)
        others = {name: build(node) for name, node in (self.config.get("compare") or {}).items()}
        if main.uses_gradients and not gradients:
            raise InputError(f"{type(main).__name__} needs gradients, and this study has none.")
        return {"model": main} | {
            name: model
            for name, model in others.items()
            if model is not None and (gradients or not model.uses_gradients)
        }

    @staticmethod
    def fit_clone(
        model: SubspaceSurrogate, runs: Simulated, callback: Callback | None, **settings: object
    ) -> SubspaceSurrogate:
        """Fit a clone of `model` whose parameters are updated by `settings`."""
        gradients = runs.gradients if model.uses_gradients else None
        model = clone(model).set_params(**settings)
        return model.fit(runs.x, runs.y.squeeze("columns"), gradients=gradients, callback=callback)

    def add_case(self, case: Case) -> dict[str, FitResult]:
        """Fit, test and illustrate a case. Returns the fits whose dimension the study left free."""
        models = self.build_models(gradients=case.train.gradients is not None)
        dims = [None, *convert_to_list(self.config.study.fixed_dims)]
        fits: dict[int | None, dict[str, FitResult]] = {dim: {} for dim in dims}
        for method, model in models.items():
            with self.context.stage(f"{case.key} {method}") as progress:
                for k, dim in enumerate(dims):
                    start, settings = time.perf_counter(), {"active_dim": dim} if dim else {}
                    fitted = self.fit_clone(
                        model, case.train, part_of(progress, k, len(dims)), **settings
                    )
                    seconds = time.perf_counter() - start
                    validation = evaluate(fitted, case.train[:2], case.test[:2])
                    fits[dim][method] = FitResult(fitted, validation, seconds)
        name = f"model_{case.key}.safetensors" if self._scores else MODEL_FILE_NAME
        self.context.log_model(fits[None]["model"].model, name)
        for k, output in enumerate(case.train.y.columns):
            key = case.key + f"_{k + 1}" * (case.train.y.shape[1] > 1)
            self._add_section(replace(case, key=key), output, fits)
        return fits[None]

    def _add_section(
        self, case: Case, output: str, fits: dict[int | None, dict[str, FitResult]]
    ) -> None:
        scores = []
        for dim, by_method in fits.items():
            for method, (model, validation, seconds) in by_method.items():
                output_model, score = model.output(output), validation.scores.loc[output]
                row: dict[str, object] = {"case": case.key, "output": output, "method": method}
                row |= {"class": type(model).__name__, "fixed": dim is not None}
                row |= {"active_dim": output_model.active_dim, "test_nrmse": score["nrmse"]}
                row |= {"coverage_95": score["coverage_95"], "seconds": seconds}
                if case.truth is not None:
                    row["subspace_distance"] = compute_subspace_distance(
                        compute_input_basis(output_model, case.train.x), case.truth
                    )
                scores.append(row)
        self._scores += scores
        linear = fits[None]["model"].validation.scores.at[output, "linear_nrmse"]
        finding = (
            f"{len(case.train.x)} runs of {case.train.x.shape[1]} inputs, tested on "
            f"{len(case.test.x)} others, where a linear model's error is {linear:.3g}."
        )
        table = _format_scores(pd.DataFrame(scores)).drop(columns=["case", "output"])
        report_figures = list(self._plot_methods(case, output, fits))
        title = case.title + f": {output}" * (case.train.y.shape[1] > 1)
        self.sections.append(
            Section(title, [finding], table, report_figures, max(2, len(fits[None])))
        )

    def _plot_methods(
        self, case: Case, output: str, fits: dict[int | None, dict[str, FitResult]]
    ) -> Iterator[ReportFigure]:
        """Yield a row for each kind of figure, with the methods side by side."""
        x, y, rows = case.train.x, case.train.y[output], []
        if y.nunique() == 1:
            return
        fixed: list[int | None] = [dim for dim in fits if dim in (1, 2)]
        for method, (model, validation, _) in fits[None].items():
            row = [
                plot_validation(output, validation),
                plot_dimension_selection(model.output(output)),
            ]
            for dim in fixed or [None]:
                row += plot_responses(fits[dim][method].model.output(output), x, y, [dim or 1])
            name = type(model).__name__
            rows.append(
                [
                    replace(
                        p, key=f"{case.key}_{method}_{p.key}", title=f"{name}: {p.title.lower()}"
                    )
                    for p in row
                ]
            )
        yield from (row[k] for k in range(max(map(len, rows))) for row in rows if k < len(row))
        for dim in fixed or [None]:
            yield from self._plot_projections(case, output, fits[dim], dim or 1)

    def _plot_projections(
        self, case: Case, output: str, fits: dict[str, FitResult], dim: int
    ) -> Iterator[ReportFigure]:
        """Plot the methods' weights, with each basis aligned to the first by Procrustes."""
        models = {type(fit.model).__name__: fit.model.output(output) for fit in fits.values()}
        bases = {name: model.projection[:, :dim] for name, model in models.items()}
        if case.truth is not None and case.truth.shape[1] == dim:
            bases["true"] = np.linalg.qr(case.truth * case.train.x.std().to_numpy()[:, None])[0]
        first = next(iter(bases.values()))
        for name, basis in bases.items():
            left, _, right = np.linalg.svd(basis.T @ first)
            bases[name] = basis @ left @ right
        for k in range(dim):
            weights = pd.DataFrame({name: basis[:, k] for name, basis in bases.items()})
            weights.index += 1
            yield ReportFigure(
                f"{case.key}_projection_{k + 1}_of_{dim}",
                f"Projection, direction {k + 1} of {dim}",
                "For standardised inputs. The bases are aligned by rotation.",
                figures.plot_lines(weights, "input", "weight"),
            )

    def log_report(self, title: str) -> float:
        """Log the report, and return `model`'s largest test NRMSE over the cases."""
        scores = pd.DataFrame(self._scores)
        free = scores[~scores["fixed"]]
        main = free[free["method"] == "model"]
        metrics = {"test_nrmse": main["test_nrmse"].max(), "coverage_95": main["coverage_95"].min()}
        for row in self._scores:
            suffix = f"{row['case']}/{row['method']}" + (
                f"_d{row['active_dim']}" if row["fixed"] else ""
            )
            keys = ("test_nrmse", "coverage_95", "active_dim", "subspace_distance")
            metrics |= {f"{key}/{suffix}": row[key] for key in keys if key in row}
        note = (
            f"At its worst, {main['class'].iloc[0]} has error {metrics['test_nrmse']:.3g} and "
            f"coverage {metrics['coverage_95']:.1%}. Error is RMSE over the output's spread, and "
            "coverage the share inside the 95% interval, on runs that no fit saw."
        )
        overview = Section("Summary", [note], _format_scores(free).drop(columns="seconds"))
        tables = {"scores": scores} | self.tables
        self.context.log_report(
            Report(title, [overview, *self.sections], tables, metrics | self.metrics)
        )
        return metrics["test_nrmse"]


def _format_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Format the scores as text."""
    table = scores[["case", "output"]].assign(method=scores["class"])
    table["d"] = scores["active_dim"].astype(str) + scores["fixed"].map({True: ", set", False: ""})
    formats = {
        "test_nrmse": ("error", "{:.3g}"),
        "coverage_95": ("coverage", "{:.1%}"),
        "subspace_distance": ("distance", "{:.2g}"),
        "seconds": ("seconds", "{:.1f}"),
    }
    available_formats = {key: value for key, value in formats.items() if key in scores}
    return table.assign(
        **{
            name: scores[key].map(format_string.format)
            for key, (name, format_string) in available_formats.items()
        }
    )
