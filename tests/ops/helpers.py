import torch
from torch.profiler import ProfilerActivity, profile

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def shifted(tensor, offset):
    """The same values and strides, `offset` elements into a buffer."""
    buffer = tensor.new_empty(tensor.numel() + offset)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def device_activity(function):
    """The names of the kernels and copies that one warm call runs on the GPU. It must not synchronise."""
    function()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
