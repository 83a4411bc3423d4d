import numpy as np
import pytest
import torch
from torch import nn

from prune_kit.graph.tracer import trace
from prune_kit.model.example import Example
from prune_kit.planning.channel_analysis import analyse
from prune_kit.planning.costs import mac_cost
from prune_kit.surgery.slicing import slicing


def test_the_dense_graph_counts_and_slices_a_model_with_a_smaller_input_and_a_module_less():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 2, 1))
    graph = analyse(model, Example.of(torch.randn(1, 3, 8, 8)), ()).graph
    model[1] = nn.Identity()
    cost = mac_cost(graph, trace(model, Example.of(torch.randn(1, 3, 4, 4))))
    assert cost.total(np.array([4])) == 4 * 4 * (3 * 4 + 4 * 2)
    slicing(graph, np.arange(16) < 4, model).apply(model)
    assert (model[0].out_channels, model[2].in_channels) == (4, 4)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_child_counts_unless_it_is_no_part_of_the_network():
    model, x = nn.Sequential(nn.Linear(3, 4), torch.jit.script(nn.Linear(4, 8)), nn.Linear(8, 2)), torch.randn(1, 3)
    assert trace(model, Example((x,))).macs == 12 + 32 + 16
    assert trace(model, Example((x,), outside=("1",))).macs == 12 + 16
