import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from prune_kit.ops.resizing import resize
from tests.ops.helpers import DTYPES, LAYOUTS, device_activity


def small(images):
    return resize(images, (6, 5))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        *[((3, 3, 56, 40), (37, 29)), ((2, 1, 9, 5), (1, 5)), ((1, 4, 5, 7), (11, 20))],
        # Enlarging, with each width of store.
        *[((2, 11, 22, 32), (88, 128)), ((3, 1, 5, 8), (9, 2)), ((1, 5, 1, 1024), (35, 701))],
        # These rows suit the wide loads: several blocks, one block for many rows, and one row for each block.
        *[((2, 3, 224, 224), (161, 160)), ((3, 1, 9, 8), (5, 12)), ((1, 5, 4, 1024), (3, 700))],
    ],
    ids=str,
)
def test_it_equals_interpolate_in_double_precision(device, layout, dtype, shape, size):
    images = torch.randn(shape, device=device).to(dtype, memory_format=layout)
    result, expected = resize(images, size), F.interpolate(images.cpu().double(), size, mode="bilinear")
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4, 1e-6 * shape[3])  # positions are float32 too
    torch.testing.assert_close(result.cpu().double(), expected, atol=tolerance, rtol=tolerance)
    assert result.dtype == dtype and result.is_contiguous(memory_format=layout)


def test_views_nan_and_an_empty_batch(device):
    images = torch.randn(4, 3, 24, 24, device=device).bfloat16()
    images[1] = torch.nan
    for view in (images[1:, :, 3::2, 1:-2], images[:, :1].expand(-1, 3, -1, -1), images.mT, images[:0]):
        expected = F.interpolate(view.float(), (6, 5), mode="bilinear")
        torch.testing.assert_close(small(view).float(), expected, atol=0.04, rtol=0.02, equal_nan=True)


def test_gradients_transforms_and_traces_meet_interpolate(device):
    images, other = torch.randn(2, 2, 3, 12, 10, device=device)
    for traced in (torch.jit.trace(small, images), make_fx(small)(images)):
        torch.testing.assert_close(traced(other), small(other))
    torch.testing.assert_close(torch.vmap(small)(other[:, None])[:, 0], small(other))
    torch.testing.assert_close(torch.func.jvp(small, (images,), (other,))[1], small(other))
    small(images.requires_grad_()).sum().backward()
    assert images.grad.sum().item() == pytest.approx(2 * 3 * 6 * 5)


@pytest.mark.gpu
def test_takes_one_launch():
    images = torch.randn(2, 3, 12, 10, device="cuda").to(memory_format=torch.channels_last)
    assert device_activity(lambda: small(images)) == ["resize"]
    images = torch.randn(2, 3, 12, 16, device="cuda")
    assert device_activity(lambda: resize(images, (6, 8))) == ["resize_rows"]
