import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from prune_kit import Pruner


class Net(nn.Module):
    """A module from a function of (self, *inputs) and the layers that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def block(inputs, outputs, size=3, **options):
    return nn.Sequential(conv(inputs, outputs, size, bias=False, **options), nn.BatchNorm2d(outputs), nn.ReLU())


def small_cnn(width=32):
    layers = [block(3, width), block(width, 2 * width, stride=2), block(2 * width, 2 * width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10))


@torch.no_grad()
def randomise_norms(model):
    """Fresh norms are the identity, which would hide a statistic that was cut in the wrong place."""
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.8, 1.6)
            if module.weight is not None:
                module.weight.uniform_(0.5, 1.0)
                module.bias.normal_(0, 0.2)
    return model


def macs(model, *args):
    # With gradients on and as plain products, attention takes no fused path that the counter can't see into.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*args)
    return counter.get_total_flops() // 2


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def relative_error(actual, expected):
    actual, expected = (torch.cat([t.flatten().double() for t in tree_leaves(x)]) for x in (actual, expected))
    return float((actual - expected).detach().norm() / expected.detach().norm())


def same_state(model, state):
    own = model.state_dict()
    return own.keys() == state.keys() and all(torch.equal(own[name], state[name]) for name in own)


def shrunk(model, shape=(2, 3, 8, 8), **options):
    """Prune `model`, check that the shrunk copy equals it on fresh input and trains, and return both objects."""
    randomise_norms(model).eval()
    pruner = Pruner(model, torch.randn(shape), **({"sparsity": 0.5, "round_to": 1} | options))
    pruner.step(1.0)
    small = pruner.shrink()
    fresh = torch.randn(3, *shape[1:])
    assert relative_error(small(fresh), model(fresh)) < 1e-5
    for network in (model, small):
        sum(output.square().sum() for output in tree_leaves(network.train()(fresh))).backward()
        assert all(p.grad is None or p.grad.isfinite().all() for p in network.parameters())
        network.eval()
    return pruner, small
