import numpy as np
import pytest
import torch
from torch import nn

from prune_kit import prune
from prune_kit.planning.correction import MOST_KINDS, corrections, kinds_of
from tests.helpers import Net, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


def test_the_same_layer_of_each_block_is_one_kind():
    names = ["stem", "layer1.0.conv1", "layer1.0.conv2", "layer2.11.conv1", "features.3", "features.7"]
    assert kinds_of(names, np.array([1, 2, 3, 4, 0, 5.5])).tolist() == [3, 0, 2, 0, 1, 1]
    many = kinds_of(list("abcdefghijk"), np.arange(11.0))
    assert many.max() == MOST_KINDS - 1 and (many[:4] == MOST_KINDS - 1).all()


def test_a_kind_that_shows_no_usable_loss_keeps_its_scores():
    true = np.array([2, 2, 1, 16, np.inf, 0])
    found = corrections(np.array([0, 0, 1, 2, 3, 4]), np.ones(6), lambda chosen: true[chosen].sum())
    assert found.tolist() == [1, 1, 0.5, 8, 1, 1]


@pytest.mark.parametrize("dimensions", ["channels", "all"])
def test_a_layer_whose_gradient_misleads_is_cut_by_its_true_loss(dimensions):
    def forward(net, x):
        main = net.main_out(net.main(x).tanh())
        # The ripple has a steep slope, and can never move the output by much.
        return main + 0.01 * (1e4 * net.ripple_out(net.ripple(x).tanh())).sin()

    layers = {name: nn.Linear(64, 64) for name in ("main", "ripple")}
    model = Net(forward, **layers, main_out=nn.Linear(64, 4), ripple_out=nn.Linear(64, 4))
    data, fresh = torch.randn(2, 1024, 64)
    small = prune(model, data[:1], data, keep_macs=0.7, dimensions=dimensions, task="regression", recover=0)
    assert small.main.out_features == 64 and relative_error(small(fresh), model(fresh)) < 0.1
