"""Programs that follow the manual of an earlier release keep working."""

import contextlib
import inspect
import pkgutil
import re

import pytest
import torch
from torch import nn

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.cli import main
from tests import surface
from tests.helpers import Net, parameters


@pytest.mark.parametrize("name", surface.CALLS)
def test_calls_take_their_arguments(name):
    in_order, by_name = map(str.split, surface.CALLS[name])
    signature = inspect.signature(pkgutil.resolve_name(name))
    assert list(signature.bind_partial(*in_order).arguments) == in_order
    assert not set(by_name) - signature.parameters.keys()


@pytest.mark.parametrize("option", surface.VALUES)
def test_options_take_their_values(option):
    values, others = surface.VALUES[option]
    for value in values.split():
        PruningCallback(**{option: value}, **others)
    with pytest.raises(ValueError, match="unheard_of"):
        PruningCallback(**{option: "unheard_of"}, **others)


@pytest.mark.filterwarnings("ignore:The cut had no calibration")
def test_prune_takes_the_shared_options():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    given = {"sparsity": 0.5, "granularity": "channel", "min_channels": 1, "runtime": "eager", "recover": 0}
    options = dict.fromkeys(surface.OPTIONS.split()) | given
    assert prune_kit.prune(model, torch.randn(2, 4), example_kwargs={}, **options)[0].out_features == 8


@pytest.mark.filterwarnings("ignore")
def test_results_have_their_members(tmp_path):
    calls, x = [], torch.randn(32, 4)

    @torch.library.custom_op("surface::twice", mutates_args=())
    def twice(values: torch.Tensor) -> torch.Tensor:
        return 2 * values

    @prune_kit.register_rule(twice)
    def rule(call):
        calls.append(call)
        call.emit(call.channels(call.inputs[0]))

    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    custom = Net(lambda net, x: net.b(twice(net.a(x))), a=model[0], b=model[2])
    pruner = prune_kit.Pruner(custom, x, keep_macs=0.5)
    found = prune_kit.search(model, x, [x], speedups=[1.5], runtime=lambda net, _: parameters(net) * 1e-6, recover=0)
    objects = {
        "pruner": pruner,
        "attachment": pruner.attach(torch.optim.SGD(model.parameters())),
        "callback": PruningCallback,
        "sums": prune_kit.filter_l1([torch.ones(1, 1, 1, 1)]),
        "found": found,
        "point": found.best,
        "exported": prune_kit.export(model, x, tmp_path / "model.pt2"),
        "call": calls[0],
    }
    members = [(kind, name) for kind, names in surface.MEMBERS.items() for name in names.split()]
    assert not [(kind, name) for kind, name in members if not hasattr(objects[kind], name)]


@pytest.mark.parametrize("name", surface.TORCH_OPS)
def test_ops_take_their_arguments(name):
    shown = surface.TORCH_OPS[name].split()
    arguments = getattr(torch.ops.prune_kit, name).default._schema.arguments
    assert [argument.name for argument in arguments][: len(shown)] == shown


@pytest.mark.parametrize("verb", surface.FLAGS)
def test_commands_take_their_flags(verb, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["prune-kit"])
    with contextlib.suppress(SystemExit):
        main([verb, "--help"])
    offered = re.findall(r"(?m)^  (?:-\w(?: \w+)?, )?--([\w.]+)", capsys.readouterr().out)
    assert not set(surface.FLAGS[verb].split()) - set(offered)
