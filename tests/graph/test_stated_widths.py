"""The widths that a timm model states are those of its real activations."""

import pytest
import timm
import torch
from torch import nn

from prune_kit import load, prune, save

pytestmark = pytest.mark.filterwarnings("ignore:The cut had no calibration")
X = torch.linspace(-1, 1, 6144).view(2, 3, 32, 32)


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_resnet", {"global_pool": "catavgmax"}), ("test_byobnet", {}), ("lcnet_035", {})],
)
def test_a_new_head_fits_and_the_levels_have_their_stated_widths(name, options, tmp_path):
    def build():
        return timm.create_model(name, num_classes=4, **options).eval()

    save(small := prune(dense := build(), X, sparsity=0.5, round_to=1), tmp_path / "small.pt")
    assert dense.feature_info == build().feature_info != small.feature_info
    for model in (small, load(build(), tmp_path / "small.pt")):
        levels = model.forward_intermediates(X, intermediates_only=True)
        assert [level["num_chs"] for level in model.feature_info] == [level.shape[1] for level in levels]
        assert model.num_features == model.forward_features(X).shape[1] < dense.num_features
        model.reset_classifier(3, **options)
        assert model(X).shape == (2, 3)


def test_a_feature_extractor_inside_another_model():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = timm.create_model("test_resnet", features_only=True)
            self.heads = nn.ModuleList(nn.Conv2d(width, 2, 1) for width in self.encoder.feature_info.channels())

        def forward(self, x):
            return [head(level) for head, level in zip(self.heads, self.encoder(x))]

    small = prune(dense := Decoder().eval(), X, sparsity=0.5, round_to=1)
    stated = small.encoder.feature_info.channels()
    assert stated == [level.shape[1] for level in small.encoder(X)] != dense.encoder.feature_info.channels()
