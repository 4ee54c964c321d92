import gpytorch
import pytest
import torch
from torch.testing import assert_close

from ridgeline.inference.evidence import Candidate, _Objective
from ridgeline.kernels import prior
from ridgeline.kernels.base_kernels import link_for
from ridgeline.models.posterior import Posterior
from ridgeline.models.subspace_exact_gp import SubspaceExactGP, parameter_values


@pytest.fixture(params=[None, gpytorch.kernels.MaternKernel()], ids=["default", "matern"])
def case(request, draw):
    x, y = draw(25, 4), draw(25)
    link = link_for(request.param, x)
    shapes = [(4, 2), (2,), (4,), (4,), (), (), (), (), (), link.initial(x).shape]
    return x, y, prior.Hyperparameters(*(0.5 * draw(1, *shape) for shape in shapes)), link


def test_posterior_matches_gpytorch_plus_linearised_projection_uncertainty(case, draw):
    x, y, hyper, link = case
    member, new = SubspaceExactGP(x, y, parameter_values(hyper), link), draw(6, 4)
    posterior = Posterior(x, y, member.hyperparameters(), link)
    here, both = posterior.at(new), torch.cat([x, new])
    assert_close(here.mean, member(new).mean)

    def ridge_at(directions):
        own, variance = hyper.link, hyper.log_link_variance
        between = link.covariance(both @ directions, x @ hyper.directions, own, variance)
        return between.matrix[0] @ posterior.weights[0]

    steps = 1e-5 * torch.eye(8).to(x).view(8, 4, 2)
    differences = [ridge_at(hyper.directions + h) - ridge_at(hyper.directions - h) for h in steps]
    jacobian = torch.stack(differences, 1) / (2 * steps.max())
    variances = (hyper.log_row_variance.mT + hyper.log_column_variance).exp().flatten()
    joint = member.forward(both).covariance_matrix + (jacobian * variances) @ jacobian.mT
    among_runs = joint[:25, :25] + member.likelihood.noise * torch.eye(25).to(x)
    expected = joint[25:, 25:] - joint[25:, :25] @ torch.linalg.solve(among_runs, joint[:25, 25:])
    assert_close(posterior.covariance(here, here), expected, atol=1e-4, rtol=1e-4)
    assert_close(posterior.variance(here), expected.diagonal(), atol=1e-4, rtol=1e-4)


def test_gradients_at_the_runs_match_finite_differences(case):
    posterior, x = Posterior(*case), case[0]
    steps = 2.0**-16 * torch.eye(4).to(x)
    expected = torch.stack([posterior.mean(x + h) - posterior.mean(x - h) for h in steps], 1)
    assert_close(posterior.gradients(), expected * 2**15, atol=1e-4, rtol=1e-4)


def test_leave_one_out_matches_refits_when_nothing_is_tuned(case):
    x, y, hyper, link = case
    none = hyper.directions[..., :0]
    hyper = hyper._replace(directions=none, log_column_variance=none[:, 0])
    residuals, variances = Posterior(x, y, hyper, link).leave_one_out(spread=0.0)
    refit = Posterior(x[1:], y[1:], hyper, link)
    here = refit.at(x[:1])
    assert_close(residuals[:1], y[:1] - here.mean)
    assert_close(variances[:1], refit.variance(here) + hyper.noise_variance[0])


def test_evidence_gradient_is_correct_and_ignores_padding(case, draw):
    x, y, hyper, link = case
    narrow = hyper._replace(
        directions=hyper.directions[..., :1], log_column_variance=hyper.log_column_variance[:, :1]
    )
    starts = [Candidate(y, each, 1.5, True) for each in (hyper, narrow)]
    objective, members = _Objective(x, starts, link), torch.arange(2, device=x.device)
    here, step = objective(objective.start, members), 1e-5 * draw(*objective.start.shape)
    ahead, behind = (objective(objective.start + h, members).loss for h in (step, -step))
    assert_close((here.gradient * step).sum(1), (ahead - behind) / 2, rtol=1e-4, atol=0)
    alone = _Objective(x, starts[1:], link)
    assert_close(alone(alone.start, members[:1]).loss, here.loss[1:])
