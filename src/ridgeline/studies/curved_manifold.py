"""`experiment=curved_manifold`: the talk's open problem, where no linear subspace suffices."""

from omegaconf import DictConfig
from torch.distributions import Normal

from ridgeline.cli.config import convert_to_list
from ridgeline.cli.context import RunContext
from ridgeline.simulators.curved import Curved
from ridgeline.simulators.running import simulate
from ridgeline.studies.comparison import Case, Comparison, sample_inputs


def run_experiment(config: DictConfig, context: RunContext) -> float | None:
    """Run the study, and return `model`'s largest test NRMSE over the cases."""
    study = config.study
    simulators = [
        Curved(form, study.input_dim, config.seed) for form in convert_to_list(study.forms)
    ]
    comparison = Comparison(config, context)
    for simulator in simulators:
        names = simulator.input_names
        train, test = (
            simulate(
                simulator,
                sample_inputs([Normal(0.0, 1.0)] * len(names), names, count, config.seed, k),
            )
            for k, count in enumerate((study.n_train, study.n_test))
        )
        comparison.add_case(Case(simulator.form, simulator.form.replace("_", " "), train, test))
    return comparison.log_report("Curved manifolds")
