import pytest
import torch
from torch import nn
from transformers import BatchEncoding

from prune_kit import Pruner, prune

X = torch.linspace(-1, 1, 256).view(64, 4)


class Keywords(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x=None, scale=1, **_):
        return super().forward(x) * scale


class Whole(Keywords):
    def forward(self, x):
        return super().forward(x["x"], x.get("scale", 1))


@pytest.mark.parametrize("kind", [dict, BatchEncoding])
def test_a_dict_is_spread_over_the_keywords(kind):
    model, batches = Keywords(), [kind({"x": X, "label": X[:, 0]})]
    small = prune(model, kind({"x": X[:2]}), batches, sparsity=0.5, round_to=1, recover=0)
    assert torch.equal(small(X), prune(model, X[:2], [X], sparsity=0.5, round_to=1, recover=0)(X))
    assert Pruner(model, kind({"x": X}), example_kwargs={"scale": 2}, sparsity=0.5).summary()["groups"]


@pytest.mark.parametrize("inputs", [{"x": X}, {"x": X, "scale": 2}])
def test_a_model_that_takes_the_dict_itself_still_gets_it(inputs):
    assert prune(Whole(), inputs, sparsity=0.5, round_to=1)[0].out_features == 8
