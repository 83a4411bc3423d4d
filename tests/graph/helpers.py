import copy

import torch
from torch import nn

import prune_kit
from tests.helpers import randomise_norms, relative_error


def halved(model, *shape, **options):
    """Prune `model`. The small one must equal it on fresh input, train, and have needed no help from the rehearsal."""
    pinned = options.pop("pinned", False)
    randomise_norms(model).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.2)
    pruner = prune_kit.Pruner(model, torch.randn(2, *shape), **({"sparsity": 0.5, "round_to": 1} | options))
    assert pinned == any("depends on this width" in reason for reason in pruner.protected.values()), pruner.protected
    pruner.step(1.0)
    small, fresh = pruner.shrink(), torch.randn(3, *shape)
    assert relative_error(small(fresh), model(fresh)) < 1e-5
    for network in (model, small):
        network.train()(fresh).square().sum().backward()
        assert all(p.grad is None or p.grad.isfinite().all() for p in network.parameters())
        network.eval()
    return pruner, small


def reloaded(small, fresh_model, tmp_path):
    prune_kit.save(small, tmp_path / "small.pt")
    loaded = prune_kit.load(fresh_model, tmp_path / "small.pt").eval()
    assert repr(loaded) == repr(small)
    return loaded


def calibrated_errors(model, *shape, **options):
    """The error on fresh data of a cut without calibration, and of one with it. The data has few degrees of freedom."""
    basis = torch.randn(3, shape[-1])

    def data(count):
        return torch.randn(count, *shape[:-1], 3) @ basis

    fresh, errors = data(64), []
    for calibration in (None, list(data(256).split(128))):
        pruner = prune_kit.Pruner(copy.deepcopy(model).eval(), data(2), recover=0, **options)
        pruner.step(1.0, calibration=calibration)
        errors.append(relative_error(pruner.shrink()(fresh), model.eval()(fresh)))
    return errors


class Dense(nn.Module):
    """A layer whose weight is a bare parameter, applied by `function(x, weight, bias)`."""

    def __init__(self, function, *shape, outputs):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(torch.randn(shape) / 4), nn.Parameter(torch.randn(outputs) / 4)

    def forward(self, x):
        return self.function(x, self.weight, self.bias)
