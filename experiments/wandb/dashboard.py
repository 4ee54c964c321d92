"""Save a wandb workspace that compares fits. It needs the extra `dashboard` and a wandb login.

python experiments/wandb/dashboard.py ENTITY [PROJECT]
"""

import argparse

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

SCORES = "test_nrmse", "coverage_95", "log_density", "crps", "fit_seconds"
FIGURES = "figures/predicted_observed", "figures/coverage", "figures/response_1d"


def build_workspace(entity, project):
    run_count = panels.SummaryMetric("runs")
    sections = {
        "Scores by run count": [
            panels.ScatterPlot(title=score, x=run_count, y=panels.SummaryMetric(score), log_x=True)
            for score in SCORES
        ],
        "Training": [
            panels.LinePlot(title="Loss per run", metric_regex="loss/.*"),
            panels.LinePlot(title="Traces", metric_regex="traces/.*"),
        ],
        "Figures": [panels.MediaBrowser(media_keys=[key]) for key in FIGURES],
    }
    return workspaces.Workspace(
        name="ridgeline fits",
        entity=entity,
        project=project,
        sections=[
            workspaces.Section(name=name, panels=section_panels, is_open=True)
            for name, section_panels in sections.items()
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default="ridgeline")
    arguments = parser.parse_args()
    print(build_workspace(arguments.entity, arguments.project).save().url)
