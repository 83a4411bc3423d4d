import math

import numpy as np
import onnx
import torch
from torch import nn

from prune_kit import export


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.conv.weight.data[0] = 0

    def forward(self, images):
        return self.conv(images).mean((2, 3)).masked_fill(torch.arange(16) == 5, -math.inf)


def test_kernels_keep_their_sums_and_masked_scores_are_no_drift(tmp_path):
    model, images = Masking(), torch.rand(32, 3, 8, 8)
    result = export(model, images[:1], path := tmp_path / "model.onnx", int8=True, calibration=images)
    assert result.drift < 0.05

    stored = {one.name: onnx.numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer}
    exact = model.conv.weight.detach().numpy() / stored["conv.weight_scale"].reshape(-1, 1, 1, 1)
    errors = stored["conv.weight_quantized"] - exact
    assert np.abs(stored["conv.weight_quantized"]).max() == 64
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() < 0.501
