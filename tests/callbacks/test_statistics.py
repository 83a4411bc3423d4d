"""A refit in mid-run starts from the model that is training, whatever BatchNorm's running statistics say."""

import copy

import torch
from torch import nn

from prune_kit.callbacks.statistics import refresh_statistics
from prune_kit.model.example import Example
from tests.callbacks.helpers import Module, Network, samples
from tests.callbacks.test_refitting import events, new_head
from tests.helpers import same_state

BATCHES = samples()[0].split(8)


def refresh(network, outside=(), batches=BATCHES):
    refresh_statistics(network, [Example((batch,)) for batch in batches], outside)


def norms(network):
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


def test_the_statistics_are_those_of_update_bn_and_nothing_else_changes():
    network = Network()
    expected = copy.deepcopy(network)
    torch.optim.swa_utils.update_bn(BATCHES, expected)
    for norm in norms(expected):
        norm.num_batches_tracked.zero_()
    refresh(network)
    torch.testing.assert_close(network.state_dict(), expected.state_dict())
    assert all(norm.training and norm.momentum == 0.1 for norm in norms(network))


def test_norms_that_are_frozen_outside_or_not_run_keep_theirs():
    network = Network()
    network.auxiliary, network.untracked = nn.BatchNorm2d(2), nn.BatchNorm2d(2, track_running_stats=False)
    network.auxiliary.running_mean += 3
    network.body.append(nn.BatchNorm2d(32))
    network.body[1][1].running_mean = network.body[1][1].running_var = None
    network.stem.eval()
    before = copy.deepcopy(network)
    refresh(network, outside=("body.0",))
    kept = [same_state(norm, old.state_dict()) for norm, old in zip(norms(network), norms(before))]
    assert kept == [True, True, True, False, True, True]


def test_a_batch_with_nan_leaves_them_alone():
    before = copy.deepcopy(network := Network())
    refresh(network, batches=[BATCHES[0], BATCHES[1] * torch.nan])
    assert same_state(network, before.state_dict())


def test_the_cut_does_not_depend_on_how_far_they_trail():
    def outputs(momentum):
        module = new_head(lambda: Module(lambda weights: torch.optim.SGD(weights, 0.0)))
        for norm in norms(module):
            norm.momentum = momentum
            norm.running_mean += 1
        events(module)
        return module.network.train()(samples()[0])

    torch.testing.assert_close(outputs(0.001), outputs(0.5), atol=1e-3, rtol=0)
