import torch
from torch.testing import assert_close

from ridgeline.core.randomness import create_generator
from ridgeline.models.grouped_gp import GroupedGP


def dense(logs, a, b):
    distances = ((a[:, None] - b) * logs[:-3].exp()).square().sum(-1)
    return logs[-3].exp() / (1 + distances).sqrt() + logs[-2].exp() * (1 + a @ b.mT)


def test_the_posterior_and_leave_one_out_match_dense_solves(draw):
    x, y, new, logs = draw(15, 2), draw(15, 3), draw(4, 2), 0.5 * draw(2, 5)
    process = GroupedGP(x, y, [1, 2], logs)
    (mean, factors), left_out = process.joint(new), process.held_out()[0]
    for column, own in enumerate(logs[[0, 1, 1]]):
        matrix, cross = dense(own, x, x) + own[-1].exp() * torch.eye(15).to(x), dense(own, new, x)
        values, inverse = y[:, column], torch.linalg.inv(matrix)
        covariance = (
            (dense(own, new, new) - cross @ inverse @ cross.mT) * (values @ inverse @ values) / 15
        )
        assert_close(mean[column], cross @ inverse @ values)
        assert_close(factors[column] @ factors[column].mT, covariance)
        assert_close(
            left_out[column, 0], matrix[0, 1:] @ torch.linalg.solve(matrix[1:, 1:], values[1:])
        )


def test_function_samples_match_posterior_variance_in_any_chunk(draw):
    x, new = draw(30, 2), draw(5, 2)
    process = GroupedGP.fit(x, torch.stack([x[:, 0].sin(), x.prod(1).tanh()], 1), [1, 1])
    functions = process.deviations(4000, create_generator(0))
    assert_close(functions(new).std(0), process.joint(new)[1].norm(dim=2), rtol=0.06, atol=0)
    assert_close(functions(new[2:3]), functions(new)[..., 2:3], rtol=1e-3, atol=1e-7)
