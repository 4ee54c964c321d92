import torch

from ridgeline.numerics.batching import eigenvalues, factor_rows, gram_schmidt


def test_nearly_dependent_rows_are_factored_as_well_as_by_householder(draw):
    rows = draw(30, 2, 6, 6) * torch.logspace(0, -12, 6).to(draw(1)) @ draw(30, 2, 6, 50)
    for factor in (gram_schmidt, factor_rows):
        q, r = factor(rows)
        assert (q @ q.mT - torch.eye(6).to(q)).abs().max() < 1e-13
        assert (r.mT @ q - rows).abs().max() < 1e-13
        assert not r.tril(-1).any()


def test_eigenvalues_keep_their_order_across_threads(draw):
    matrices = draw(1501, 3, 3)
    torch.testing.assert_close(eigenvalues(matrices).prod(-1).real, matrices.det())
