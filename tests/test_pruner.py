import copy
import io

import pytest
import torch
from torch import nn

from prune_kit import Pruner, prune
from tests.helpers import conv, relative_error, same_state, small_cnn

X = torch.randn(4, 3, 8, 8)
GRANULARITIES = ["channel", "kernel", "weight", "2:4"]


def train(model, optimizer, steps=2):
    x = X.to(next(model.parameters()).device)
    for _ in range(steps):
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := (model(x) - 1).square().mean()).backward(), loss)[2])


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.usefixtures("brief_recovery")
def test_building_scoring_and_shrinking_change_nothing(granularity):
    model = nn.Sequential(small_cnn(16), nn.Dropout())
    model[0][1].eval()
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes, attributes = [m.training for m in model.modules()], [set(vars(m)) for m in model.modules()]
    pruner = Pruner(model, X, sparsity=0.5, granularity=granularity)
    pruner.step(0.0)
    pruner.shrink()
    small = prune(model, X, [X], sparsity=0.5, granularity=granularity)
    assert same_state(model, state) and torch.equal(torch.get_rng_state(), rng)
    assert [m.training for m in model.modules()] == [m.training for m in small.modules()] == modes
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in (*model.modules(), *small.modules()))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=3)])
def test_pruned_weights_are_zero_at_every_forward(kind, granularity, device):
    model = small_cnn(16)
    pruner = Pruner(model, X, sparsity=0.5, granularity=granularity)
    optimizer = kind(model.to(device).parameters())
    pruner.attach(optimizer)
    train(model, optimizer)
    pruner.step(1.0)
    weight, leaks = model[1][0].weight, []
    gone, before = weight == 0, weight.clone()
    model.register_forward_pre_hook(lambda *_: leaks.append(bool(weight[gone].any())))
    train(model, optimizer, 3)
    assert gone.float().mean() > 0.4 and leaks and not any(leaks)
    assert not torch.equal(weight, before)


@pytest.mark.parametrize("kind", [torch.optim.Adam, lambda p: torch.optim.SGD(p, 0.05, momentum=0.9)])
def test_training_goes_on_unchanged_after_shrinking_in_place(kind):
    models = [small_cnn(16).double()]
    models.append(copy.deepcopy(models[0]))
    for model in models:
        model.register_forward_pre_hook(lambda _, args: args[0].double())
        pruner, optimizer = Pruner(model, X, keep_macs=0.5), kind(model.parameters())
        pruner.attach(optimizer)
        train(model, optimizer)
        pruner.step(1.0)
        if model is models[1]:
            pruner.shrink_in_place()
        train(model, optimizer)
    assert models[1][1][0].weight.numel() < models[0][1][0].weight.numel()
    assert relative_error(models[1](X), models[0](X)) < 1e-8


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_state_restores_the_masks(granularity):
    model = small_cnn(16)
    other, options = copy.deepcopy(model), {"sparsity": 0.5, "granularity": granularity, "criterion": "random"}
    pruner = Pruner(model, X, **options)
    pruner.step(0.5)
    torch.save(pruner.state_dict(), file := io.BytesIO())
    torch.manual_seed(7)
    restored = Pruner(other, X, **options)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same_state(other, model.state_dict())
    pruner.step(1.0)
    restored.step(1.0)
    assert same_state(other, model.state_dict()) and restored.summary() == pruner.summary()


def test_a_model_whose_code_insists_on_bfloat16():
    model = small_cnn(16).bfloat16()
    model.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    assert prune(model, X, sparsity=0.5)[1][0].weight.shape == (16, 8, 3, 3)


def test_a_compiled_model_gives_a_plain_copy():
    model = small_cnn(16).eval()
    expected = prune(model, X, keep_macs=0.5)
    model[1] = torch.compile(model[1], backend="eager")
    model[2].forward = torch.compile(model[2].forward, backend="eager")
    small = prune(torch.compile(model, backend="eager"), X, keep_macs=0.5)
    assert same_state(small, expected.state_dict()) and torch.equal(small(X), expected(X))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_bad_weights_are_named_and_nothing_is_pruned(value, granularity, device):
    model = small_cnn(16).to(device)
    pruner = Pruner(model, X, sparsity=0.5, granularity=granularity)
    with torch.no_grad():
        model[1][0].weight[3, 2, 1, 0] = value
    with pytest.raises(ValueError, match=r"'1\.0' has NaN or infinite weights"):
        pruner.step(1.0)
    assert pruner.progress == pruner.summary()["sparsity"] == 0
    assert all(model[index][0].weight.all() for index in range(3))


@pytest.mark.parametrize("granularity", ["channel", "weight"])
@pytest.mark.parametrize(("criterion", "message"), [(torch.log, "NaN or infinite scores"), (torch.sum, "one score")])
def test_bad_scores_are_named(criterion, message, granularity):
    with pytest.raises(ValueError, match=f"'0.0'.*{message}|{message}.*'0.0'"):
        prune(small_cnn(16), X, sparsity=0.5, granularity=granularity, criterion=criterion)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one target.*got none"),
        ({"keep_macs": 0.5, "sparsity": 0.5}, "keep_macs and sparsity"),
        ({"keep_macs": 50}, "For 50%, write 0.5"),
        ({"keep_macs": "0.5"}, "keep_macs must be a number"),
        ({"keep_params": float("nan")}, "keep_params must be"),
        ({"sparsity": 1.0}, "sparsity must be"),
        ({"speedup": 0.5}, "above 1"),
        ({"speedup": 2, "granularity": "weight"}, "zeros alone"),
        ({"granularity": "2:4", "sparsity": 0.9}, "always removes half"),
        ({"keep_mac": 0.5}, "Nearest: 'keep_macs'"),
        ({"sparsity": 0.5, "granularity": "filter"}, "granularity must be one of"),
        ({"sparsity": 0.5, "criterion": "fpgm", "granularity": "weight"}, "needs granularity='channel'"),
        ({"sparsity": 0.5, "criterion": "second_order"}, "needs calibration"),
        ({"sparsity": 0.5, "round_to": 0}, "round_to must be"),
        ({"sparsity": 0.5, "min_channels": 1.5}, "min_channels must be"),
        ({"sparsity": 0.5, "max_sparsity": {"0": 2}}, "max_sparsity must be"),
        ({"sparsity": 0.5, "ignore": "1.00"}, r"matches nothing.*'1\.0'"),
        ({"sparsity": 0.5, "ignore": [nn.Conv1d]}, "matches nothing.*Conv2d"),
        ({"sparsity": 0.5, "ignore": [nn.ReLU()]}, "name globs"),
        ({"sparsity": 0.5, "ignore": [nn.Conv2d]}, "(?s)no channels that can be pruned.*ignore"),
        ({"sparsity": 0.9, "max_sparsity": 0.5, "granularity": "weight"}, "reachable is sparsity=0.5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        prune(small_cnn(16), X, **options)


@pytest.mark.parametrize(
    ("build", "inputs", "options", "message"),
    [
        (lambda: nn.Linear(3, 3), None, {"granularity": "kernel"}, "no convolution"),
        (lambda: conv(3, 8), X, {}, "no channels that can be pruned"),
        (nn.ReLU, X, {}, "no channels that can be pruned"),
        (small_cnn, None, {}, "example_inputs is needed"),
        (small_cnn, X[:, :2], {}, "does not run on the example input"),
        (lambda: small_cnn().to("meta"), X, {}, "meta device"),
        (lambda: "resnet18", X, {}, "must be a torch.nn.Module"),
    ],
)
def test_bad_models(build, inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        prune(build(), inputs, sparsity=0.5, **options)
