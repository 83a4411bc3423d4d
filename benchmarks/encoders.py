"""Whole torchvision models, set up for inference."""

import torch
import torchvision
from torch import Tensor, nn


def encoder(name: str, device: str, batch: int, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """A channels_last model and its input. The norms get real statistics, so that activations don't fade to zero."""
    with torch.device(device):
        model, images = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224)
    model.to(dtype, memory_format=torch.channels_last)
    images = images.to(dtype, memory_format=torch.channels_last)
    torch.optim.swa_utils.update_bn([images], model)
    return model.eval(), images
