import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from prune_kit import Pruner, load, prune, save
from tests.helpers import Net, block, conv, randomise_norms, same_state, small_cnn

X = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)
FORMATS = Path(__file__).parents[1] / "formats" / "earlier"


def tiny():
    return nn.Sequential(block(3, 4, 1), block(4, 4, groups=4), conv(4, 2, 1))


@pytest.fixture
def path(tmp_path):
    save(prune(small_cnn(16), X, keep_macs=0.5), tmp_path / "small.pt")
    return tmp_path / "small.pt"


def test_a_file_of_format_1_still_loads():
    model = load(tiny(), FORMATS / "model-1.pt").eval()
    assert (model[1][0].in_channels, model[1][0].groups, model[1][1].num_features) == (2, 2, 2)
    torch.testing.assert_close(model(X), torch.load(FORMATS / "model-1-output.pt"))


@pytest.mark.parametrize("granularity", ["channel", "weight"])
def test_a_pruner_state_of_format_1_still_loads(granularity):
    pruner = Pruner(model := tiny(), X, sparsity=0.5, granularity=granularity)
    pruner.load_state_dict(torch.load(FORMATS / f"pruner-{granularity}-1.pt"))
    weights = torch.cat([layer.weight.flatten() for layer in model.modules() if isinstance(layer, nn.Conv2d)])
    assert pruner.progress == 1 and int(weights.count_nonzero()) == 28


def test_load_in_a_fresh_process(path):
    code = (
        "import sys, prune_kit; from tests.helpers import *;"
        "print(parameters(prune_kit.load(small_cnn(16), sys.argv[1])))"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True, cwd=FORMATS.parents[2])
    assert int(result.stdout) == sum(p.numel() for p in load(small_cnn(16), path).parameters()) < 10_000


def test_a_bare_state_dict_loads(path):
    torch.save(state := small_cnn(16).state_dict(), path)
    assert same_state(load(small_cnn(16), path), state)


def test_a_model_pruned_twice_loads_onto_the_original(path):
    smaller = prune(load(small_cnn(16), path), X, keep_macs=0.5)
    save(smaller, path)
    assert same_state(load(small_cnn(16), path), smaller.state_dict())


def test_either_side_may_be_wrapped_or_compiled(path):
    expected = load(small_cnn(16), path).state_dict()
    wrapped = load(nn.ModuleDict({"net": torch.compile(small_cnn(16))}), path)
    assert same_state(wrapped["net"]._orig_mod, expected)
    save(wrapped, path)
    assert same_state(load(small_cnn(16), path), expected)


def test_the_model_keeps_its_dtype_layout_and_frozen_flags(path):
    model = load(small_cnn(16).to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_(False), path)
    weight = model[1][0].weight
    assert weight.dtype == torch.bfloat16 and not weight.requires_grad
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_a_buffer_outside_the_state_dict_is_cut_too(tmp_path):
    def build():
        model = Net(lambda net, x: net.out(net.a(x) * net.gain), a=block(3, 16), out=conv(16, 2))
        model.register_buffer("gain", torch.arange(16.0).view(16, 1, 1), persistent=False)
        return randomise_norms(model).eval()

    save(small := prune(build(), X, sparsity=0.5), tmp_path / "small.pt")
    assert torch.equal(load(build(), tmp_path / "small.pt")(X), small(X))


def rewrite(change):
    return lambda path: torch.save(change(torch.load(path)), path)


@pytest.mark.parametrize(
    ("damage", "build", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), None, "truncated"),
        (lambda path: path.write_bytes(b""), None, "truncated"),
        (lambda path: path.write_text("version https://git-lfs"), None, "no PyTorch file"),
        (rewrite(lambda saved: saved | {"format_version": 99}), None, "version 99, which is newer"),
        (rewrite(lambda saved: saved["state_dict"]), tiny, "another architecture"),
        (rewrite(lambda saved: [1, 2]), None, "neither a file from prune_kit.save"),
        (rewrite(lambda saved: {"state_dict": saved["state_dict"]}), None, "no format version"),
        (rewrite(lambda saved: saved | {"code": Path()}), None, "holds a Python object .*Path"),
        (None, lambda: small_cnn(32), r"another architecture.*\[16"),
        (None, tiny, "another architecture"),
    ],
)
def test_a_bad_file_leaves_the_model_as_it_was(damage, build, message, path):
    if damage:
        damage(path)
    model = build() if build else small_cnn(16)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load(model, path)
    assert same_state(model, state)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(_, file):
        Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        save(small_cnn(16), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
