import torch
from torch.testing import assert_close

from ridgeline.numerics.lbfgs import Evaluation, minimize


def test_members_converge_independently_of_a_failed_member(device):
    optimum = torch.tensor([1.0, -0.5, torch.nan, 2.0], dtype=torch.float64, device=device)

    def rosenbrock(points, members):
        points = points.detach().requires_grad_()
        a, b = points.mT
        loss = (optimum[members] - a) ** 2 + 20 * (b - a**2) ** 2
        (gradient,) = torch.autograd.grad(loss.sum(), points)
        return Evaluation(loss.detach(), gradient, lambda v: v, lambda s: s.norm(dim=-1))

    best, loss = minimize(rosenbrock, optimum.new_zeros(4, 2), evaluations=200, tolerance=1e-14)
    sound = optimum.isfinite()
    assert_close(best[sound], torch.stack([optimum, optimum**2], 1)[sound], atol=1e-5, rtol=0)
    assert loss[2].isnan()
