import copy
import random

import pytest
import torch

from prune_kit.ops import MaskApplier, apply_masks_
from tests.ops.helpers import DTYPES, device_activity, shifted


def random_mask(shape, device):
    return (torch.rand(shape) < 0.5).to(device)


def random_case(rng, device):
    """A buffer, a view of it with permuted and sometimes gapped dimensions, and an unaligned mask."""
    shape = [rng.choice([1, 2, 3, 5, 8, 9]) for _ in range(rng.randint(1, 5))]
    buffer = torch.randn(shape).to(device, rng.choice([*DTYPES, torch.float64]))
    view = buffer[tuple(slice(None, None, rng.choice([1, 1, 1, 2])) for _ in shape)]
    view = view.permute(rng.sample(range(len(shape)), len(shape)))
    mask = random_mask([rng.choice([1, size]) for size in view.shape], device)
    return buffer, view, shifted(mask, rng.randint(0, 3))


@pytest.mark.parametrize("apply", [apply_masks_, lambda *lists: MaskApplier(*lists)()], ids=["op", "applier"])
@pytest.mark.parametrize("count", [1, 3, 400])
def test_random_ranks_layouts_and_masks(device, apply, count):
    rng = random.Random(count)
    buffers, views, masks = zip(*(random_case(rng, device) for _ in range(count)))
    expected = [buffer.cpu().clone() for buffer in buffers]
    for buffer, view, mask in zip(expected, views, masks):
        buffer.as_strided(view.shape, view.stride()).mul_(mask.cpu())
    apply(views, masks)
    assert all(torch.equal(buffer.cpu(), want) for buffer, want in zip(buffers, expected))


def test_rows_and_columns_of_one_weight_over_nan(device):
    weight = torch.nn.Parameter(torch.full((70, 36, 3, 3), torch.nan).to(device, memory_format=torch.channels_last))
    rows, columns = random_mask((70, 1, 1, 1), device), random_mask((1, 36, 1, 1), device)
    empty, scalar = torch.ones(0, 3, device=device), torch.ones((), device=device)
    apply_masks_([weight, empty, weight, scalar], [rows, empty > 0, columns, scalar < 0])
    assert torch.equal(weight == 0, ~(rows & columns).expand_as(weight))
    assert torch.equal(weight.isnan(), (rows & columns).expand_as(weight))
    assert scalar == 0


@pytest.mark.parametrize("cached", [False, True])
def test_autograd_notices_the_write(device, cached):
    weight = torch.randn(4, device=device, requires_grad=True)
    lists = [weight], [random_mask(4, device)]
    apply = MaskApplier(*lists) if cached else lambda: apply_masks_(*lists)
    for _ in range(2):
        loss = (weight * weight).sum()
        apply()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_applier_follows_changed_masks_and_moved_storage(device):
    conv = torch.nn.Conv2d(8, 8, 3, device=device)
    mask = random_mask((8, 8, 1, 1), device)
    applier = MaskApplier([conv.weight], [mask])
    retired = []

    def swap_and_keep_the_old():
        retired.append(conv.weight.data.fill_(1))
        conv.weight.data = conv.weight.data.clone()

    def free_and_reuse_the_address():
        conv.weight.data = torch.empty(0, device=device)
        conv.weight.data = torch.empty(8, 8, 3, 3, device=device, memory_format=torch.channels_last)

    changes = [conv.train, conv.train, swap_and_keep_the_old, free_and_reuse_the_address, conv.half, conv.cpu]
    for change in [*changes, lambda: conv.to(device)]:
        change()
        conv.weight.data.fill_(1)
        mask.copy_(random_mask(mask.shape, device))
        applier()
        assert torch.equal(conv.weight.bool().cpu(), mask.expand(8, 8, 3, 3).cpu())
    assert retired[0].all()


def test_a_copied_applier_masks_the_copied_tensors(device):
    weight = torch.ones(4, device=device)
    applier = MaskApplier([weight], [torch.tensor([True, False, True, False], device=device)])
    applier()
    weight_copy, applier_copy = copy.deepcopy((weight.fill_(1), applier))
    applier_copy()
    assert (weight.tolist(), weight_copy.tolist()) == ([1, 1, 1, 1], [1, 0, 1, 0])


def test_applier_in_compiled_code(device):
    weight = torch.ones(2, device=device)
    applier = MaskApplier([weight], [torch.tensor([True, False], device=device)])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        weight.add_(1)
        applier()

    step()
    assert weight.tolist() == [2, 0]


def test_opcheck(device):
    tensors = [torch.randn(4, 3, 2, 2, device=device), torch.randn(5, device=device)]
    masks = [random_mask((4, 1, 1, 1), device), random_mask(5, device)]
    torch.library.opcheck(torch.ops.prune_kit.apply_masks_.default, (tensors, masks))


def test_bad_input_leaves_every_tensor_alone(device):
    tensors = [torch.ones(2, 3, device=device), torch.ones(2, 3, device=device)]
    drop = torch.zeros(2, 3, dtype=torch.bool, device=device)
    for masks, error, message in [
        ([drop], ValueError, "2 tensors and 1 masks"),
        ([drop, drop.float()], TypeError, r"masks\[1\] is torch.float32"),
        ([drop, drop[0]], ValueError, r"masks\[1\] has shape \(3,\)"),
        ([drop, drop[:, :2]], ValueError, r"masks\[1\] has shape \(2, 2\)"),
        ([drop, drop.to("meta")], ValueError, r"masks\[1\] is on meta"),
    ]:
        with pytest.raises(error, match=message):
            apply_masks_(tensors, masks)
    assert all(tensor.all() for tensor in tensors)


@pytest.mark.gpu
def test_takes_one_launch_and_can_be_captured():
    weights = [torch.ones(16, 8, 3, 3, device="cuda") for _ in range(200)]
    masks = [random_mask((1, 8, 1, 1), "cuda") for _ in weights]
    applier = MaskApplier(weights, masks)
    assert device_activity(applier) == device_activity(lambda: apply_masks_(weights, masks)) == ["apply_masks"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        applier()
    masks[-1].zero_()
    graph.replay()
    assert not weights[-1].any()


@pytest.mark.gpu
def test_huge_tensor():
    tensor = torch.ones(2**20 + 3, 4096, dtype=torch.bfloat16, device="cuda")
    rows = random_mask((len(tensor), 1), "cuda")
    apply_masks_([tensor], [rows])
    assert torch.equal(tensor.amin(1).bool(), rows[:, 0]) and torch.equal(tensor.amax(1).bool(), rows[:, 0])
