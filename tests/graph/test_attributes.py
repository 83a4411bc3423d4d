"""Widths that are held in a module's plain integers."""

import pytest
import torch
from torch import nn

import prune_kit
from tests.graph.helpers import halved, reloaded
from tests.helpers import Net, conv, relative_error


def gate(first, second):
    return first * second.sigmoid()


# What lies between two convs, the second's inputs, the attributes, and those once all widths are halved.
USES = {
    "view": (lambda net, x: x.view(-1, net.n, 4, 4), 16, 16, 8),
    "multiple": (lambda net, x: gate(*x.view(-1, 2 * net.n, 4, 4).chunk(2, 1)), 8, 8, 4),
    "fraction": (lambda net, x: gate(*x.split(net.n // 2, 1)), 8, 16, 8),
    "split size": (lambda net, x: gate(*x.split(net.n, 1)), 8, 8, 4),
    "split sizes": (lambda net, x: torch.cat(x.split(net.n, 1)[::-1], 1), 16, [4, 12], [2, 6]),
    "slice of all": (lambda net, x: torch.cat([x, x.relu()], 1)[:, : net.n], 32, 32, 16),
    "slices": (lambda net, x: torch.cat([x[:, net.n :], x[:, : net.n].relu()], 1), 16, 4, 2),
    "from the end": (lambda net, x: torch.cat([x[:, -net.n :], x], 1), 20, 4, 2),
    "narrow": (lambda net, x: torch.cat([x.narrow(1, net.n[0], net.n[1]), x], 1), 22, (4, 6), (2, 3)),
    "factory": (lambda net, x: x + torch.ones(net.n, 1, 1), 16, 16, 8),
    "groups": (lambda net, x: nn.functional.group_norm(x, net.n), 16, 4, 2),
}


@pytest.mark.parametrize("name", USES)
def test_an_attribute_follows_its_width(name, tmp_path):
    middle, width, before, after = USES[name]

    def build():
        return Net(lambda net, x: net.out(middle(net, net.a(x))), a=conv(3, 16), out=conv(width, 2), n=before, other=16)

    _, small = halved(model := build(), 3, 4, 4)
    assert (small.a.out_channels, small.n, small.other, model.n) == (8, after, 16, before)
    loaded, x = reloaded(small, build(), tmp_path), torch.randn(1, 3, 4, 4)
    assert loaded.n == after and torch.equal(loaded(x), small(x))


@pytest.mark.parametrize(
    ("use", "reason"),
    [(lambda net, x: x / net.n, "div in the top-level forward scales"), (lambda net, x: x, "attribute n holds")],
)
def test_an_attribute_with_a_second_meaning_stays(use, reason):
    def forward(net, x):
        x = x if "div" in reason else x.view(len(x), 3, net.n).view(x.shape)
        return net.out(net.b(use(net, net.a(x).view(-1, net.n, 4, 4))))

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), out=conv(16, 2), n=16)
    pruner, small = halved(model, 3, 4, 4, pinned="div" in reason)
    assert (small.n, small.b.out_channels) == (16, 8) and reason in pruner.protected["a"]


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = conv(3, 32), conv(16, 16), conv(48, 2)
        self.half_width, self.position = 16, 16

    def forward(self, x):
        return self.join(*self.a(x).chunk(2, 1))

    def forward_for_export(self, x):
        return self.join(*self.a(x).split([self.half_width, self.half_width], 1))

    def join(self, first, second):
        return self.out(torch.cat([first, second, self.b(second)], 1))


def test_a_size_that_only_another_method_reads_follows_too():
    _, small = halved(Halves(), 3, 4, 4, ignore=["b"])
    x = torch.randn(1, 3, 4, 4)
    assert (small.half_width, small.position) == (8, 16)
    assert torch.equal(small.forward_for_export(x), small(x))


def test_group_norm_loses_whole_groups(tmp_path):
    def build():
        return nn.Sequential(conv(3, 12), nn.GroupNorm(4, 12), nn.SiLU(), conv(12, 2))

    model = build()
    with torch.no_grad():
        model[0].weight[[0, 1, 2, 6, 7, 8]] *= 0.01
    expected = model[0].weight[[3, 4, 5, 9, 10, 11]].clone()
    _, small = halved(model, 3, 4, 4)
    assert torch.equal(small[0].weight, expected)
    assert repr(reloaded(small, build(), tmp_path)[1]) == repr(nn.GroupNorm(2, 6))


def test_a_norm_along_other_axes_protects_nothing():
    model = Net(lambda net, x: net.out(nn.functional.normalize(net.norm(net.a(x)), dim=-1)), norm=nn.LayerNorm([4, 4]))
    model.a, model.out = conv(3, 16), conv(16, 2)
    assert halved(model, 3, 4, 4)[1].a.out_channels == 8


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_yolo_runs_the_forward_that_it_exports(name, monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model, x = tasks.DetectionModel(f"{name}.yaml", verbose=False).eval(), torch.rand(1, 3, 64, 64)
    pruner = prune_kit.Pruner(model, x, keep_macs=0.3)
    pruner.step(1.0)
    small = pruner.shrink()
    splitting = [module for module in small.modules() if hasattr(module, "forward_split")]
    for module in splitting:
        module.forward = module.forward_split
    assert splitting and relative_error(small(x), model(x)) < 1e-5
