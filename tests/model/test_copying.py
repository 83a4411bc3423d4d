import functools
import os
import pickle
import queue
import sqlite3
import tempfile
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prune_kit import prune
from prune_kit.model.copying import plain_copy, scratch_copy

X = torch.linspace(-1, 1, 24).view(6, 4)


class Tapped(nn.Module):
    """Its forward reads what a hook stored."""

    def __init__(self, make_hook):
        super().__init__()
        self.first, self.second, self.out, self.taps = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 2), {}
        self.first.register_forward_hook(make_hook(self))

    def forward(self, x):
        return self.out(self.second(self.first(x).relu()).relu()) + self.taps["first"].sum(1, keepdim=True)


def through_a_helper(model):
    def store(output):
        model.taps["first"] = output

    return torch.no_grad()(lambda _, __, output: store(output))


def as_a_global(model):
    return eval("lambda _, __, output: model.taps.update(first=output)", {"model": model})


def hook_over(value, taps_of):
    return lambda _, __, output: taps_of(value).update(first=output)


HOOKS = {
    "self": lambda model: lambda _, __, output: model.taps.update(first=output),
    "attribute": lambda model: hook_over(model.taps, lambda taps: taps),
    "list": lambda model: hook_over([model], lambda held: held[0].taps),
    "weak reference": lambda model: hook_over(weakref.ref(model), lambda ref: ref().taps),
    "builtin method": lambda model: hook_over(model.taps.update, lambda update: SimpleNamespace(update=update)),
    "default": lambda model: lambda _, __, output, taps=model.taps: taps.update(first=output),
    "partial": lambda model: functools.partial(lambda key, _, __, output: model.taps.update({key: output}), "first"),
    "helper": through_a_helper,
    "global": as_a_global,
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_copys_hook_serves_the_copy(kind):
    model = Tapped(HOOKS[kind])
    expected = model(X)
    model(-X)
    stale = model.taps["first"]
    assert torch.equal(plain_copy(plain_copy(model))(X), expected)
    assert model.taps["first"] is stale


def test_pruning_follows_what_a_hook_passes_on():
    model = Tapped(HOOKS["self"])
    with torch.no_grad():
        model.second.weight[8:] = model.second.bias[8:] = model.out.weight[:, 8:] = 0
    small = prune(model, X[:1], sparsity=0.5, round_to=1, ignore="first")
    assert small.second.out_features == 8
    torch.testing.assert_close(small(X), model(X))


def test_a_patched_forward_and_a_weak_parent_follow_the_copy():
    model = nn.Sequential(nn.Linear(4, 2))
    forward = model[0].forward
    model[0].forward, model[0].parent = lambda x: 2 * forward(x), weakref.ref(model)
    duplicate = scratch_copy(model)
    duplicate[0].weight.zero_()
    assert torch.equal(duplicate(X), 2 * model[0].bias.expand(6, 2))
    assert duplicate[0].parent() is duplicate


def test_functions_that_know_nothing_of_the_model_are_shared():
    model, calls = nn.Linear(4, 2), []
    model.pool = F.interpolate
    assert pickle.loads(pickle.dumps(plain_copy(model))).pool is F.interpolate
    model.register_forward_hook(lambda *_: calls.append(model))
    duplicate = plain_copy(model)
    duplicate(X)
    assert calls == [duplicate]


def test_resources_and_data_are_shared():
    model, data = nn.Linear(4, 2), TensorDataset(X)
    with tempfile.NamedTemporaryFile() as file:
        held = [threading.Lock(), threading.Event(), queue.Queue(), file, (row for row in X), data, DataLoader(data)]
        held += [iter(DataLoader(data)), sqlite3.connect(":memory:"), torch, LightningDataModule(), Trainer()]
        model.held = held
        model.helper = SimpleNamespace(lock=held[0], weight=model.weight)
        duplicate = plain_copy(model)
        assert list(map(id, duplicate.held)) == list(map(id, held))
        assert duplicate.helper.lock is held[0] and duplicate.helper.weight is duplicate.weight
        del duplicate
        assert os.path.exists(file.name)


def test_an_activation_inside_an_object_is_no_obstacle():
    model = nn.Linear(4, 2)
    model.last = SimpleNamespace(output=model(X))
    assert torch.equal(plain_copy(model).last.output, model(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("script", [torch.jit.script, lambda module: torch.jit.trace(module, X)])
def test_a_scripted_child_is_copied_and_left_whole(script):
    child = script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4), child)
    small = prune(model, X, sparsity=0.5, round_to=1)
    assert small[0].out_features == 8 and torch.equal(small[3](X), child(X))
    small(X).sum().backward()
    assert all(weight.grad is not None for weight in small.parameters())
    assert all(weight.grad is None for weight in model.parameters())
