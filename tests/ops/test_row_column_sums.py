import pytest
import torch

from prune_kit.ops import row_column_sums
from tests.ops.helpers import device_activity

SHAPES = [(64, 3, 1), (300, 70, 1), (0, 5, 1), (96, 1, 96), (64, 4, 32), (6, 45, 3), (1, 1, 1), (3, 0, 1)]


def expected_margins(flat, shapes):
    parts = []
    for matrix, (rows, columns, groups) in zip(flat.cpu().double().split([k * c for k, c, _ in shapes]), shapes):
        dense = torch.block_diag(*matrix.view(groups, rows // groups, columns))
        parts += [dense.sum(1), dense.sum(0)]
    return torch.cat(parts).to(flat)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shapes", [SHAPES, [(4, 3, 2)] * 1000], ids=["mixed", "many"])
def test_margins_are_those_of_the_block_diagonal_matrix(device, dtype, shapes):
    flat = torch.rand(sum(k * c for k, c, _ in shapes), dtype=dtype, device=device)
    torch.testing.assert_close(row_column_sums(flat, shapes), expected_margins(flat, shapes))


def test_each_sum_counts_in_one_row_and_one_column(device):
    flat = torch.rand(12, device=device, requires_grad=True)
    row_column_sums(flat, [(4, 3, 2)]).sum().backward()
    assert flat.grad.tolist() == [2] * 12


def test_bad_shapes(device):
    with pytest.raises(ValueError, match="describe 12 sums"):
        row_column_sums(torch.ones(11, device=device), [(4, 3, 1)])
    with pytest.raises(ValueError, match=r"shapes\[0\] has 4 rows.*3 groups"):
        row_column_sums(torch.ones(12, device=device), [(4, 3, 3)])


@pytest.mark.gpu
def test_takes_one_deterministic_launch():
    flat = torch.rand(sum(k * c for k, c, _ in SHAPES), device="cuda")
    assert device_activity(lambda: row_column_sums(flat, SHAPES)) == ["row_column_sums"]
    assert torch.equal(row_column_sums(flat, SHAPES), row_column_sums(flat, SHAPES))
