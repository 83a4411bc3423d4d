"""Ctrl-C, wherever it comes, leaves the model, its optimizer and its pruner as they were."""

import copy
import sys

import pytest
import torch

from prune_kit import Pruner, load, prune, save
from prune_kit.surgery.plan import module_edits
from tests.formats.models import Cnn, Vit, images

X = images(2)


def interrupt(action, function):
    """Raises KeyboardInterrupt as `function` first returns."""

    def watch(frame, event, _):
        if event == "return" and frame.f_code.co_qualname == function:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        sys.setprofile(None)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def state_of(model, *others):
    modules = [(type(module), sorted(vars(module))) for module in model.modules()]
    weights = [(id(weight), plain(weight.grad)) for weight in model.parameters()]
    states = [plain(part.state_dict()) for part in (model, *others)]
    return repr(model), modules, weights, module_edits(model), states, model(X).tolist()


def training(build, **options):
    model = build().eval()
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    pruner = Pruner(model, X, **options)
    pruner.attach(optimizer)
    return model, optimizer, pruner


@pytest.mark.parametrize(
    ("build", "options", "calibration"),
    [
        (Cnn, {"keep_macs": 0.5}, None),
        (Cnn, {"sparsity": 0.5, "granularity": "weight"}, None),
        (Cnn, {"keep_macs": 0.5, "recover": 0}, [images(16)]),
        (Vit, {"keep_macs": 0.5, "recover": 0, "dimensions": ["resolution"]}, [images(16)]),
    ],
)
def test_step(build, options, calibration):
    model, optimizer, pruner = parts = training(build, **options)
    before = state_of(*parts)
    interrupt(lambda: pruner.step(1.0, calibration=calibration), "Engine.apply_masks")
    assert state_of(*parts) == before
    pruner.step(1.0, calibration=calibration)
    model(X).sum().backward()
    optimizer.step()
    assert pruner.progress == 1
    torch.testing.assert_close(pruner.shrink()(X), model(X))


@pytest.mark.parametrize("function", ["invalidate_guards", "Plan.apply", "forget_autograd_shapes"])
@pytest.mark.parametrize(("build", "dimensions"), [(Vit, ["heads"]), (Cnn, ["channels", "blocks"])])
def test_shrink_in_place(build, dimensions, function, monkeypatch):
    keep = 0.6 if build is Vit else 0.3
    model, optimizer, pruner = parts = training(build, keep_macs=keep, dimensions=dimensions, recover=0)
    pruner.step(1.0, calibration=[images(16)])
    before, expected = state_of(*parts), pruner.shrink()
    monkeypatch.setattr("prune_kit.engine.shrinking._check", lambda *_: None)  # it cuts copies first
    interrupt(pruner.shrink_in_place, function)
    assert state_of(*parts) == before
    pruner.shrink_in_place()
    assert torch.equal(model(X), expected(X))
    model(X).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("function", ["invalidate_guards", "Plan.apply", "_fill"])
def test_load(function, tmp_path):
    small = prune(Vit().eval(), X, [images(16)], keep_macs=0.1, dimensions="all", recover=0)
    save(small, tmp_path / "small.pt")
    before = state_of(model := Vit().eval())
    interrupt(lambda: load(model, tmp_path / "small.pt"), function)
    assert state_of(model) == before
    assert torch.equal(load(model, tmp_path / "small.pt")(X), small(X))
