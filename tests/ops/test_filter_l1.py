import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision

from prune_kit.ops import filter_l1
from tests.ops.helpers import DTYPES, LAYOUTS, device_activity, shifted

SHAPES = [
    (64, 3, 7, 7),
    (72, 64, 3, 3),
    (130, 67, 1, 1),
    (33, 31, 3, 3),
    (300, 1, 5, 5),
    (0, 8, 3, 3),
    (16, 8, 1, 7),
    (1, 1, 1, 1),
    (6, 4, 16, 16),
    (2, 3, 50, 51),
    (4, 0, 3, 3),
    (3, 4, 0, 2),
    (9, 12, 2, 2),
]


def assert_sums(sums, weights, signed=False):
    arrays = [weight.detach().cpu().double().numpy() for weight in weights]
    expected = [(array if signed else np.abs(array)).sum((2, 3)) for array in arrays]
    assert [tuple(view.shape) for view in sums] == [array.shape for array in expected]
    flat = np.concatenate([array.ravel() for array in expected])
    np.testing.assert_allclose(sums.flat.detach().cpu(), flat, rtol=1e-5, atol=2e-4 if signed else 0)


def resnet50_weights(device):
    with torch.device(device):
        return [p.detach() for p in torchvision.models.resnet50().parameters() if p.dim() == 4]


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS, ids=["KCRS", "KRSC"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_match_numpy(device, dtype, layout, signed):
    weights = [torch.randn(shape).to(device, dtype, memory_format=layout) for shape in SHAPES]
    sums = filter_l1(weights, signed=signed)
    assert sums.flat.dtype == torch.float32
    assert_sums(sums, weights, signed)


@pytest.mark.parametrize("count", [1, 64, 65, 2500])
def test_random_lists_of_mixed_dtypes_layouts_and_alignments(device, count):
    rng = random.Random(count)
    weights = []
    for _ in range(count):
        shape = (rng.randint(1, 20), rng.randint(1, 20), rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 3, 5]))
        weight = torch.randn(shape).to(rng.choice(DTYPES), memory_format=rng.choice(LAYOUTS))
        weights.append(shifted(weight.to(device), rng.choice([0, 0, 1, 2, 3, 4])))
    assert_sums(filter_l1(weights), weights)


def test_other_strides(device):
    base = torch.randn(12, 8, 5, 5, device=device)
    weights = [base[::2], base[:, 1:4], base[..., 1:4, ::2], base.transpose(0, 1), base[:1].expand(3, 8, 5, 5), base]
    assert_sums(filter_l1(weights), weights)


def test_one_float64_weight_makes_the_sums_float64(device):
    weights = [torch.randn(4, 4, 3, 3, device=device, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    sums = filter_l1(weights)
    torch.testing.assert_close(sums[1], weights[1].abs().sum((2, 3)), rtol=1e-14, atol=0)


def test_half_precision_is_summed_in_float32(device):
    assert filter_l1([torch.full((1, 4, 3, 3), 60000.0, dtype=torch.float16, device=device)]).flat[0] == 540000


def test_nan_and_inf_reach_only_their_own_pair(device):
    weight = torch.ones(2, 4, 3, 3, device=device)
    weight[0, 1, 2, 2], weight[1, 3, 0, 0] = torch.nan, -torch.inf
    expected = torch.tensor([[9, torch.nan, 9, 9], [9, 9, 9, torch.inf]])
    for layout in LAYOUTS:
        torch.testing.assert_close(filter_l1([weight.to(memory_format=layout)])[0].cpu(), expected, equal_nan=True)


def test_the_result_is_a_sequence_of_views():
    sums = filter_l1(torch.ones(k, 2, k, 1) for k in (1, 2, 3))
    assert sums[-1].tolist() == [[3, 3]] * 3
    assert [len(view) for view in sums[::-2]] == [3, 1]
    sums[1].zero_()
    assert sums.flat.tolist() == [1, 1, 0, 0, 0, 0, 3, 3, 3, 3, 3, 3]
    with pytest.raises(IndexError, match="3 weights"):
        sums[3]


def test_a_weight_that_moved_or_changed_shape_is_read_afresh(device):
    weight = torch.nn.Parameter(torch.randn(8, 8, 3, 3, device=device))
    for change in (
        lambda w: w,
        lambda w: w.transpose(0, 1),
        lambda w: torch.randn_like(w).contiguous(),
        lambda w: w.view(8, 3, 3, 8).permute(0, 3, 1, 2),
        lambda w: w[:4],
        lambda w: w.half(),
        lambda w: w.view(torch.bfloat16),
    ):
        weight.data = change(weight.data)
        assert_sums(filter_l1([weight]), [weight])


@pytest.mark.parametrize("signed", [False, True])
def test_gradients(device, signed):
    shapes = [(2, 3, 2, 2), (0, 2, 1, 1), (3, 1, 1, 1)]
    weights = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *ws: filter_l1(ws, signed=signed).flat, weights)


@pytest.mark.parametrize("signed", [False, True])
def test_opcheck(device, signed):
    weights = [
        torch.randn(4, 8, 3, 3).to(device, memory_format=torch.channels_last).requires_grad_(),
        torch.randn(5, 3, 1, 1).to(device, torch.bfloat16).requires_grad_(),
    ]
    torch.library.opcheck(torch.ops.prune_kit.filter_l1.default, (weights, signed))


def test_meta_weights():
    sums = filter_l1(resnet50_weights("meta"))
    assert sums.flat.is_meta and sums[-1].shape == (2048, 512)


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager", "dynamic": True}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"dynamic": True}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_compiled_training_step(device, options):
    def step(x, first, second):
        sums = filter_l1([first, second * 2])
        return torch.conv2d(x, first).mean() + sums.flat.sqrt().sum() + sums[1].amax(0).sum()

    def plain_step(x, first, second):
        sums = [first.abs().sum((2, 3)), (second * 2).abs().sum((2, 3))]
        return torch.conv2d(x, first).mean() + sum(s.sqrt().sum() for s in sums) + sums[1].amax(0).sum()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, **options)
    for rows in (8, 9, 10, 11) if options.get("dynamic") else (8,) * 4:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 4, 6, 6, device=device)
        weights = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 4, 3, 3), (5, 7, 1, 1))]
        loss, expected = compiled(x, *weights), plain_step(x, *weights)
        torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-3)
        grads, expected_grads = torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights)
        torch.testing.assert_close(grads, expected_grads, rtol=1e-3, atol=1e-3)


def test_bad_input_names_the_weight(device):
    good = torch.ones(2, 2, 1, 1, device=device)
    with pytest.raises(ValueError, match=r"weights\[1\] has shape \(2, 2\).*rank 4"):
        filter_l1([good, good[..., 0, 0]])
    with pytest.raises(TypeError, match=r"weights\[1\] is torch.int32"):
        filter_l1([good, good.int()])
    with pytest.raises(ValueError, match=r"weights\[1\] is on meta"):
        filter_l1([good, good.to("meta")])
    with pytest.raises(ValueError, match="at least one weight"):
        filter_l1([])
    with pytest.raises(TypeError, match="list of weights"):
        filter_l1(good)


@pytest.mark.gpu
def test_a_cpu_weight_among_gpu_weights():
    with pytest.raises(ValueError, match=r"weights\[1\] is on cuda:0, but weights\[0\] is on cpu"):
        filter_l1([torch.ones(2, 2, 1, 1), torch.ones(2, 2, 1, 1, device="cuda")])


@pytest.mark.gpu
def test_resnet50_takes_one_launch_and_only_its_output():
    weights = resnet50_weights("cuda")
    assert device_activity(lambda: filter_l1(weights)) == ["filter_l1"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    sums = filter_l1(weights)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == sums.flat.nbytes
    assert_sums(sums, weights)


@pytest.mark.gpu
def test_layout_and_alignment_change_no_bit():
    weights = [torch.randn(shape, device="cuda") for shape in SHAPES]
    expected = filter_l1(weights).flat
    assert torch.equal(filter_l1([w.to(memory_format=torch.channels_last) for w in weights]).flat, expected)
    assert torch.equal(filter_l1([shifted(w, 1) for w in weights]).flat, expected)


@pytest.mark.gpu
def test_graph_capture_with_a_kernel_not_yet_loaded():
    weights = [torch.randn(8, 8, 3, 3, device="cuda", dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = filter_l1(weights)
    for _ in range(2):
        weights[0].normal_()
        graph.replay()
        assert_sums(sums, weights)


@pytest.mark.gpu
def test_runs_on_the_current_stream_of_a_new_thread():
    weight = torch.zeros(64, 64, 3, 3, device="cuda")
    filter_l1([weight])
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            weight.fill_(1)
            return filter_l1([weight]).flat.unique().tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [9]


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "layout"), [(1, LAYOUTS[0]), (3, LAYOUTS[0]), (3, LAYOUTS[1])], ids=str)
def test_huge_weight(size, layout):
    shape = (2**31 // (4096 * size**2) + 3, 4096, size, size)
    weight = torch.empty(shape, device="cuda", dtype=torch.bfloat16, memory_format=layout).normal_()
    sums = filter_l1([weight, weight[:2]])
    for rows in (slice(0, 4), slice(-4, None)):
        torch.testing.assert_close(sums[0][rows], weight[rows].float().abs().sum((2, 3)))
    assert torch.equal(sums[1], sums[0][:2])
