"""A file gives the model that was saved, or an error."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from prune_kit import load, prune, save
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import fit, large_images, transformer
from tests.formats.models import CUTS, Cnn, Vit, images

X = images(2)


def cut(name, model=None):
    build, options = CUTS[name]
    return prune((model or build()).eval(), X, [images(16)], recover=0, **options)


@pytest.mark.parametrize("name", CUTS)
def test_a_model_that_was_cut_further_is_refused(name, tmp_path):
    save(CUTS[name][0](), tmp_path / "dense.pt")
    save(small := cut(name), tmp_path / "small.pt")
    expected = small(X)
    with pytest.raises(ValueError, match=r"cut further.*fresh model"):
        load(small, tmp_path / "dense.pt")
    assert torch.equal(load(small, tmp_path / "small.pt")(X), expected)


def test_a_cut_model_takes_a_further_cut(tmp_path):
    save(smaller := cut("channels", small := cut("blocks")), tmp_path / "smaller.pt")
    assert torch.equal(load(small, tmp_path / "smaller.pt")(X), smaller(X))


def setting(name, attribute, value):
    return {"edits": [{"kind": "SetAttribute", "name": name, "attribute": attribute, "value": value}]}


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (Cnn, setting("blocks.0.body.1", "training", 0)),
        (Vit, setting("patches", "stride", (1, 1))),
        (Cnn, setting("blocks.0.body.3", "groups", 4)),
        (Vit, setting("layer.self_attn", "num_heads", 8)),
        (Vit, setting("layer.self_attn", "num_heads", "2")),
        (Vit, setting("layer.self_attn", "_modules", 1)),
        (Vit, setting("nowhere", "num_heads", 2)),
        (Cnn, {"edits": [{"kind": "Resize", "name": "", "before": (16, 16), "after": (0, 8)}]}),
        (Cnn, {"edits": [{"kind": "Resize", "name": "", "before": (16, 16), "after": (32, 32)}]}),
        (Cnn, {"groups": {"stem": "1"}}),
    ],
)
def test_an_edit_that_no_cut_makes_is_refused(build, change, tmp_path):
    save(build(), path := tmp_path / "model.pt")
    torch.save(torch.load(path) | change, path)
    with pytest.raises(ValueError, match="is damaged"):
        load(build(), path)


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_groups, self.weight = 8, nn.Parameter(torch.rand(32))

    def forward(self, x):
        return F.group_norm(x, self.num_groups, self.weight)


def around(norm):
    return nn.Sequential(nn.Conv2d(3, 32, 1), norm, nn.ReLU(), nn.Conv2d(32, 4, 1))


def test_a_norms_groups_follow_its_weight_in_a_bare_state_dict(tmp_path):
    small = prune(around(OwnNorm()), X, [X], keep_macs=0.5, recover=0)
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    assert small[1].num_groups == 4 and torch.equal(load(around(OwnNorm()), tmp_path / "bare.pt")(X), small(X))


def test_groups_that_show_in_no_tensor_need_a_record(tmp_path):
    def build():
        return around(nn.GroupNorm(8, 32, affine=False))

    save(small := prune(build(), X, [X], keep_macs=0.5, recover=0), tmp_path / "small.pt")
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    with pytest.raises(ValueError, match="how many groups 1 has left"):
        load(build(), tmp_path / "bare.pt")
    assert torch.equal(load(load(build(), tmp_path / "small.pt"), tmp_path / "bare.pt")(X), small(X))


def test_an_average_that_shrank_in_place_keeps_its_heads(tmp_path):
    def build():
        module = transformer()
        module.ema = timm.utils.ModelEmaV3(module.network, decay=0.5)
        module.on_train_batch_end = lambda *_: module.ema.update(module.network)
        return module

    options = {"sparsity": 0.5, "round_to": 1, "end_epoch": 1, "shrink_at_target": True, "verbose": False}
    trainer = fit(module := build(), PruningCallback(**options), data=large_images(), validation=large_images())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    x = next(iter(large_images()))[0]
    assert module.ema.module.blocks[0].attn.num_heads == 2
    assert torch.equal(load(build(), tmp_path / "last.ckpt").eval().ema(x), module.eval().ema(x))


def test_heads_that_were_cut_before_the_run_load_from_its_checkpoint(tmp_path):
    x, module = next(iter(large_images()))[0], transformer()
    module.network = prune(module.network, x, [x], sparsity=0.5, round_to=1, recover=0)
    pruning = PruningCallback(sparsity=0.5, dimensions=["channels"], round_to=1, end_epoch=1, verbose=False)
    fit(module, pruning, data=large_images(), validation=large_images(), max_epochs=2).save_checkpoint(tmp_path / "a")
    torch.testing.assert_close(load(transformer(), tmp_path / "a").network.eval()(x), module.network.eval()(x))
