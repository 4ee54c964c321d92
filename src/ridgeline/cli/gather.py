"""`task=gather`: the jobs of a multirun as one table and report."""

import json
from pathlib import Path

import pandas as pd
from omegaconf import DictConfig, OmegaConf

from ridgeline.cli.config import require_setting
from ridgeline.cli.context import RunContext
from ridgeline.cli.jobs import describe_job, find_finished_jobs
from ridgeline.core.errors import InputError
from ridgeline.reporting.sweep import build_sweep_report


def _tabulate_varying_settings(jobs: dict[Path, DictConfig]) -> pd.DataFrame:
    """Return each job's model class, and the settings that vary among the jobs."""
    rows = [OmegaConf.to_container(OmegaConf.create(describe_job(each))) for each in jobs.values()]
    table = pd.json_normalize(rows).map(lambda cell: str(cell) if isinstance(cell, list) else cell)
    table.insert(0, "model", table.pop("model._target_").str.removeprefix("ridgeline."))
    counts = table.groupby("model").nunique(dropna=False).max()
    varying = [
        name
        for name in table.columns[1:]
        if (counts[name] if name.startswith("model.") else table[name].nunique(dropna=False)) > 1
        and not (
            name.endswith(".seed") and table[name].fillna(table["seed"]).eq(table["seed"]).all()
        )
    ]
    return table[["model", *varying]]


def gather_sweep(config: DictConfig, context: RunContext) -> None:
    """Run `task=gather` on the finished jobs under `sweep_path`."""
    sweep = Path(
        require_setting(config.sweep_path, "sweep_path", "the multirun's directory")
    ).expanduser()
    jobs = {k: v for k, v in find_finished_jobs(sweep).items() if v.task.name != config.task.name}
    if not jobs:
        raise InputError(f"{sweep} has no finished jobs.")
    metrics = pd.DataFrame([json.loads((each / "metrics.json").read_text()) for each in jobs])
    finished_job_numbers = {each.name.partition("-")[0] for each in jobs}
    missing = [
        each.name
        for each in sorted(sweep.iterdir())
        if each.name.isdigit() and each.name not in finished_job_numbers
    ]
    context.log_report(
        build_sweep_report(
            [each.name for each in jobs], _tabulate_varying_settings(jobs), metrics, missing
        )
    )
