import random

import pytest
import torch
import torch.nn.functional as F

from prune_kit.ops import im2col
from tests.ops.helpers import DTYPES, LAYOUTS, device_activity, shifted


@pytest.mark.parametrize("layout", LAYOUTS, ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_random_windows_equal_unfold(device, dtype, layout):
    rng = random.Random(f"{dtype}{layout}")
    for _ in range(15):
        options = {
            name: (rng.randint(low, high), rng.randint(low, high))
            for name, low, high in [("kernel_size", 1, 4), ("stride", 1, 3), ("padding", 0, 3), ("dilation", 1, 2)]
        }
        x = torch.randn(rng.randint(1, 3), rng.randint(1, 40), rng.randint(7, 30), rng.randint(7, 30))
        x = shifted(x.to(device, dtype, memory_format=layout), rng.randint(0, 1))
        assert torch.equal(im2col(x, **options).cpu(), F.unfold(x.cpu(), **options)), (x.shape, options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 20, 56, 56), {"kernel_size": 3, "padding": 1}),
        ((1, 3, 224, 224), {"kernel_size": 7, "stride": 2, "padding": 3}),
        ((1, 3, 224, 224), {"kernel_size": 32, "stride": 32}),
        ((2, 600, 1, 1), {"kernel_size": 1}),
        ((1, 2, 4, 9000), {"kernel_size": 3, "padding": 1}),
        ((1, 5, 33, 33), {"kernel_size": 3, "padding": 36, "dilation": 36}),
        ((0, 4, 5, 5), {"kernel_size": 3}),
    ],
    ids=["resnet", "stem", "patches", "pixel", "wide", "atrous", "empty"],
)
def test_real_and_extreme_shapes(device, shape, options):
    x = torch.randn(shape)
    for layout in LAYOUTS:
        assert torch.equal(im2col(x.to(device, memory_format=layout), **options).cpu(), F.unfold(x, **options))


def test_other_strides(device):
    base = torch.randn(4, 6, 12, 12, device=device)
    for x in (base[::2, 1:, 2:, ::2], base.transpose(2, 3), base[:, :1].expand(4, 5, 12, 12)):
        assert torch.equal(im2col(x, 3, padding=1), F.unfold(x, 3, padding=1))


def test_patches_times_weights_is_a_grouped_convolution(device):
    x, weight = torch.randn(2, 6, 9, 9).double().to(device), torch.randn(12, 2, 3, 3).double().to(device)
    patches = im2col(x, 3, stride=2, groups=3).unflatten(1, (3, -1))
    product = weight.view(3, 4, -1) @ patches
    torch.testing.assert_close(product.reshape(2, 12, 4, 4), F.conv2d(x, weight, stride=2, groups=3))


@pytest.mark.parametrize("options", [([2, 2],), ([3, 2], [2, 1], [1, 0], [1, 2], 2)])
def test_opcheck_and_gradient(device, options):
    x = torch.randn(1, 2, 5, 6).to(device, torch.float64, memory_format=torch.channels_last).requires_grad_()
    torch.library.opcheck(torch.ops.prune_kit.im2col.default, (x, *options))
    assert torch.autograd.gradcheck(lambda x: im2col(x, *options), [x], fast_mode=True)


def test_bad_input(device):
    x = torch.ones(1, 4, 5, 5, device=device)
    for call, error, message in [
        (lambda: im2col(x[0], 3), ValueError, "rank 4"),
        (lambda: im2col(x.long(), 3), TypeError, "torch.int64"),
        (lambda: im2col(x, 3, groups=3), ValueError, "groups=3"),
        (lambda: im2col(x, 3, stride=0), ValueError, "stride must be"),
        (lambda: im2col(x, 3, padding=-1), ValueError, "padding must be"),
        (lambda: im2col(x, 3, dilation=3), ValueError, "too small"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
def test_a_batch_takes_one_launch():
    x = torch.randn(8, 16, 14, 14, device="cuda")
    assert device_activity(lambda: im2col(x, 3)) == ["im2col"]


@pytest.mark.gpu
def test_huge_output():
    x = torch.randn(2400, 64, 56, 56, device="cuda", dtype=torch.bfloat16)
    patches = im2col(x, 3, padding=1)
    assert patches.numel() > 2**32
    assert torch.equal(patches[-2:], F.unfold(x[-2:], 3, padding=1))
