"""Cuts that come with no record of how they were made."""

import copy

import numpy as np
import pytest
import timm
import torch
import transformers
from lightning.pytorch import Trainer
from torch import nn

from prune_kit import load, prune, save
from tests.callbacks.helpers import Module, loader, samples
from tests.helpers import Net, randomise_norms, same_state

X = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)


def network(channels=3, classes=5, kernel=3):
    return nn.Sequential(
        nn.Conv2d(channels, 32, 1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel, padding="same", groups=32),
        nn.Conv2d(64, 64, 1),
        nn.Conv2d(64, 64, 1, groups=16),
        nn.Conv2d(64, 32, 1),
        nn.Conv2d(32, 32, 1, groups=2),
        nn.ConvTranspose2d(32, 16, 2),
        nn.Flatten(),
        nn.Linear(400, classes),
    ).eval()


@pytest.fixture(scope="module")
def small():
    return prune(randomise_norms(network()), X, sparsity=0.5, round_to=1)


def test_a_bare_state_dict_of_a_cut_loads_and_can_be_saved_again(small, tmp_path):
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    loaded = load(network(), tmp_path / "bare.pt")
    assert small[3].groups < 32 and small[5].groups < 16
    assert repr(loaded) == repr(small) and torch.equal(loaded(X), small(X))
    save(loaded, tmp_path / "again.pt")
    assert torch.equal(load(network(), tmp_path / "again.pt")(X), small(X))


def test_norms_folded_after_the_cut(small, tmp_path):
    def fold(model):
        return torch.ao.quantization.fuse_modules(model, [["0", "1"]])

    save(fold(small), tmp_path / "folded.pt")
    assert torch.equal(load(fold(network()), tmp_path / "folded.pt")(X), fold(small)(X))


def test_the_checkpoint_of_a_small_model_that_was_fine_tuned(tmp_path):
    images = samples(4)[0]
    module = Module()
    module.network = prune(module.network, images, keep_macs=0.5)
    trainer = Trainer(max_steps=2, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module, loader())
    trainer.save_checkpoint(tmp_path / "tuned.ckpt")
    assert torch.equal(load(Module(), tmp_path / "tuned.ckpt").network.eval()(images), module.network.eval()(images))


def with_rows(name, rows):
    state = network().state_dict()
    return state | {name: state[name][:rows]}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: network(classes=4).state_dict(), r"10.weight has shape \[4, 400\]"),
        (lambda: prune(network(classes=4), X, sparsity=0.5).state_dict(), r"10.weight has shape \[4, "),
        (lambda: network(classes=6).state_dict(), r"10.weight has shape \[6, 400\]"),
        (lambda: network(channels=1).state_dict(), r"0.weight has shape \[32, 1, 1, 1\]"),
        (lambda: network(kernel=1).state_dict(), r"3.weight has shape \[64, 1, 1, 1\]"),
        (lambda: with_rows("1.running_var", 8), "its 1 disagree"),
        (lambda: with_rows("0.weight", 8), "no layer next to it"),
    ],
)
def test_what_is_no_cut_is_refused(state, cause, tmp_path):
    torch.save(state(), tmp_path / "other.pt")
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"another architecture.*{cause}"):
        load(model, tmp_path / "other.pt")
    assert same_state(model, before)


def test_a_bare_state_dict_brings_its_number_of_heads(tmp_path):
    def build():
        return timm.models.VisionTransformer(4, 2, num_classes=5, embed_dim=32, depth=1, num_heads=4).eval()

    small = prune(build(), X, sparsity=0.5, round_to=1)
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    assert small.blocks[0].attn.num_heads == 2
    assert torch.equal(load(build(), tmp_path / "bare.pt")(X), small(X))


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "shard"),
    [
        ("ViTForImageClassification", {"image_size": 4, "patch_size": 2}, X, "1GB"),  # renames its keys
        ("BertForMaskedLM", {"vocab_size": 20}, torch.arange(12).view(2, 6), "10KB"),  # ties its weights
        ("GPT2LMHeadModel", {"vocab_size": 20}, torch.arange(12).view(2, 6), "1GB"),  # its layers keep their widths
    ],
)
def test_a_folder_from_save_pretrained(kind, settings, inputs, shard, tmp_path):
    def build():
        return getattr(transformers, kind)(getattr(transformers, kind).config_class(**SIZES, **settings)).eval()

    small = prune(build(), inputs, sparsity=0.5, round_to=1)
    small.save_pretrained(tmp_path, max_shard_size=shard)
    assert small.num_parameters() < build().num_parameters()
    assert torch.equal(load(build(), tmp_path)(inputs).logits, small(inputs).logits)


@pytest.mark.parametrize("name", ["small.pt", "small.safetensors"])
def test_groups_that_numpy_computed(name, tmp_path):
    def build():
        width = np.int64(8)
        return nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, width, 1, groups=width // 4), nn.Conv2d(8, 2, 1))

    save(small := prune(build(), X, sparsity=0.5, round_to=1), tmp_path / name)
    assert torch.equal(load(build(), tmp_path / name)(X), small(X))


def test_a_bare_state_dict_with_extra_state(tmp_path):
    class Noted(nn.Sequential):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    small = prune(Noted(*network()).eval(), X, sparsity=0.5, round_to=1)
    small.note = {"classes": ["cat"]}
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    loaded = load(Noted(*network()).eval(), tmp_path / "bare.pt")
    assert loaded.note == small.note and torch.equal(loaded(X), small(X))


def test_a_resized_model_notes_the_buffers_that_its_state_dict_leaves_out(tmp_path):
    def build():
        def forward(net, x):
            return net.out(net.patches(x).flatten(2).mT + net.table(net.places)).mean(1)

        model = Net(forward, patches=nn.Conv2d(3, 8, 2, 2), table=nn.Embedding(64, 8), out=nn.Linear(8, 2))
        model.register_buffer("places", torch.arange(64)[None], persistent=False)
        return model

    x = torch.randn(4, 3, 16, 16)
    small = prune(build(), x, [x], keep_macs=0.7, dimensions=["resolution"], recover=0)
    torch.save(nn.ModuleDict({"net": small}).state_dict(), tmp_path / "bare.pt")
    assert torch.equal(load(build(), tmp_path / "bare.pt")(x), small(x))


def test_a_sparse_buffer_is_refused_by_safetensors_alone(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("edges", torch.eye(2).to_sparse())
    save(model, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"edges is sparse\. Use \.pt"):
        save(model, tmp_path / "model.safetensors")
