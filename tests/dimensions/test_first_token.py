"""The last layers of a transformer that is read through its class token."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

from prune_kit import Pruner, export, load, prune, save, search
from prune_kit.dimensions.first_token import FirstTokenOnly
from prune_kit.model.example import Example
from prune_kit.planning.analysis import Analysis
from prune_kit.reporting.text import describe_cut
from tests.dimensions.test_blocks import TINY, first, hugging_face_vit, images, timm_vit, torchvision_vit
from tests.helpers import macs, parameters, relative_error
from tests.planning.test_planner import FORMATS, tiny_vit

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
MIX = {"dimensions": ["channels", "blocks"], "recover": 0}


def tokens(count):
    return torch.randn(count, 6, 16)


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 2)
        self.pool, self.head = pool, nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.pool(self, self.encoder(x)))


def class_token(_, x):
    return x[:, 0]


MODELS = {
    "timm": (timm_vit, images),
    "torchvision": (torchvision_vit, images),
    "hugging face": (hugging_face_vit, images),
    "bert": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **TINY)),
        lambda count: torch.randint(50, (count, 6)),
    ),
    "encoder": (lambda: Pooled(class_token), tokens),
}


def stepped(model, data, **options):
    pruner = Pruner(model.eval(), data(2), **{"keep_macs": 0.9} | MIX | options)
    pruner.step(1.0, calibration=[data(16)])
    return pruner


@pytest.mark.parametrize("name", MODELS)
def test_skipping_unread_tokens_meets_a_target_with_no_loss(name, tmp_path):
    build, data = MODELS[name]
    dense, fresh = build().eval(), data(3)
    pruner = stepped(copy.deepcopy(dense), data)
    small, summary = pruner.shrink(), pruner.summary()
    assert parameters(small) == parameters(dense) and "only the first token" in " ".join(describe_cut(summary))
    assert summary["macs"]["kept"] <= 0.9 * summary["macs"]["dense"]
    saved = macs(dense.train(), fresh[:2]) - macs(small.train(), fresh[:2])
    assert saved == summary["macs"]["dense"] - summary["macs"]["kept"]
    first(small(fresh)).sum().backward()

    save(small, tmp_path / "small.pt")
    torch.save(small.state_dict(), tmp_path / "bare.pt")
    copies = [load(build(), tmp_path / file) for file in ("small.pt", "bare.pt")]
    for model in (small, *copies, copy.deepcopy(small)):
        assert macs(model.train(), fresh) == macs(small.train(), fresh)
        assert relative_error(first(model.eval()(fresh)), first(dense.eval()(fresh))) < 1e-5


def last_of_the_largest(_, x):
    return x[torch.arange(len(x)), (x[:, :, 0] > 1e6).int().argmax(1)]  # the first, on any usual input


@pytest.mark.parametrize(
    "pool",
    [
        lambda _, x: x.mean(1),
        lambda _, x: x[:, -1],
        lambda _, x: x[:, 0] + 0 * x[:, 1],
        lambda model, x: x.mean(1) if model.training else x[:, 0],
        last_of_the_largest,
        # These read only the first of 6 tokens, and others of a longer input.
        lambda _, x: x[:, ::6].mean(1),
        lambda _, x: x[:, -6],
        lambda _, x: x[:, 0] + x[:, 6:].sum(1),
        lambda _, x: x.unflatten(1, (-1, 6))[:, :, 0].mean(1),
        # These hide a NaN.
        lambda _, x: x[:, 0] + 1e-9 * x.nan_to_num().mean(1),
        lambda _, x: x[:, 0] + (x > 1e6).sum(1),
    ],
)
def test_a_model_that_may_read_other_tokens_keeps_them(pool):
    assert "first_token" not in stepped(Pooled(pool), tokens).summary()


def noting_the_mean(model, x):
    model.mean = x.mean()  # as for a further loss
    return x[:, 0]


def test_tokens_that_are_read_beside_the_outputs_stay():
    assert "first_token" not in stepped(Pooled(noting_the_mean), tokens).summary()


@pytest.mark.parametrize(
    "pool",
    [
        lambda _, x: x[..., 0, :],
        lambda _, x: x[:, :1].flatten(1),
        lambda _, x: x.select(1, 0),
        lambda _, x: x.narrow(1, 0, 1).mean(1),
        lambda _, x: {"class": x[:, 0], "patches": x[:, 1:]}["class"],
    ],
)
def test_the_first_token_may_be_taken_in_any_usual_way(pool):
    dense = Pooled(pool).eval()
    small = stepped(copy.deepcopy(dense), tokens).shrink()
    assert parameters(small) == parameters(dense)
    for fresh in (torch.randn(1, 1, 16), torch.randn(1, 9, 16), torch.randn(6, 6, 16)):
        assert relative_error(small(fresh), dense(fresh)) < 1e-5


@pytest.mark.parametrize("mask", [torch.randn(6, 6), torch.randn(6, 6, 6), torch.ones(6, 6).triu(1).bool()])
def test_calls_may_differ_from_the_example(mask):
    dense, fresh = Pooled(class_token).eval(), tokens(3)
    pruner = stepped(copy.deepcopy(dense), tokens)
    assert "encoder.layers.1.self_attn" in pruner.summary()["first_token"]
    small = pruner.shrink()
    assert relative_error(small.encoder(fresh, mask)[:, 0], dense.encoder(fresh, mask)[:, 0]) < 1e-5
    ours, theirs = (model.encoder.layers[1].norm2(input=fresh) for model in (small, dense))
    assert relative_error(ours[:, 0], theirs[:, 0]) < 1e-5


def test_labels_in_the_example_do_not_stand_in_the_way():
    build, data = MODELS["bert"]
    example = {"input_ids": data(2), "labels": torch.tensor([0, 1])}
    assert (
        "bert.encoder.layer.1.output"
        in Analysis(build().eval(), Example(kwargs=example)).dimension(FirstTokenOnly, {}).modules
    )


def test_a_pooler_alone_has_nothing_to_skip():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **TINY)).eval()
    assert Analysis(model, Example.of(torch.randint(50, (2, 6)))).dimension(FirstTokenOnly, {}).modules == []


def test_a_tiny_layer_scale_does_not_hide_the_attention():
    modules = stepped(timm_vit(init_values=1e-9), images).summary()["first_token"]
    assert {"blocks.1.attn.proj", "blocks.1.mlp"} <= set(modules)
    assert not any(name.startswith("blocks.0") or name.endswith(("qkv", "attn", "norm1")) for name in modules)


@pytest.mark.parametrize("options", [{"dimensions": ["channels", "heads"]}, {"dimensions": "blocks"}])
def test_it_is_only_for_mixes_with_blocks(options):
    pruner = stepped(timm_vit(), images, **options)
    assert "first_token" not in pruner.summary() and parameters(pruner.shrink()) < parameters(timm_vit())


def test_ignored_modules_see_every_token():
    modules = stepped(timm_vit(), images, ignore=["blocks.1.attn.proj"]).summary()["first_token"]
    assert "blocks.1.mlp" in modules and "blocks.1.attn.proj" not in modules


@pytest.mark.parametrize("keep", [0.6, 0.3, 0.1])
def test_a_mix_is_counted_truly_equals_the_masked_model_and_resumes(keep):
    dense, fresh = timm_vit().eval(), images(2)
    pruner = stepped(masked := copy.deepcopy(dense), images, keep_macs=keep, dimensions="all", recover=3)
    small = pruner.shrink()
    assert macs(small, fresh) == pruner.summary()["macs"]["kept"] <= keep * macs(dense, fresh)
    assert pruner.summary()["first_token"] and relative_error(small(fresh), masked(fresh)) < 1e-5
    resumed = Pruner(dense, images(2), keep_macs=keep, dimensions="all")
    resumed.load_state_dict(pruner.state_dict())
    assert resumed.summary()["first_token"] == pruner.summary()["first_token"]


def test_the_result_pickles_compiles_exports_and_is_pruned_again(tmp_path):
    small, fresh = stepped(timm_vit(), images).shrink(), images(3)
    export(small, images(2), tmp_path / "small.pt2")
    exported, compiled = (
        torch.export.load(tmp_path / "small.pt2"),
        torch.compile(small, backend="eager", fullgraph=True),
    )
    for model in (pickle.loads(pickle.dumps(small)), exported.module(), compiled):
        assert relative_error(model(fresh), small(fresh)) < 1e-5
    smaller = prune(small, images(2), [images(16)], keep_macs=0.7, **MIX)
    assert macs(smaller, fresh) <= 0.7 * macs(small, fresh)


@pytest.mark.parametrize("name", ["timm", "torchvision", "bert"])
def test_a_second_cut_can_still_remove_the_last_blocks(name, tmp_path):
    build, data = MODELS[name]
    dense, fresh = build().eval(), data(3)
    small = stepped(copy.deepcopy(dense), data).shrink()
    before, after = (Pruner(model, data(2), keep_params=1.0, dimensions="blocks").summary() for model in (dense, small))
    assert after["blocks"] == before["blocks"]
    keep = (before["params"]["minimum"] + 1) / parameters(dense)
    smaller = prune(small, data(2), [data(16)], keep_params=keep, dimensions="blocks", recover=0)
    assert parameters(smaller) == before["params"]["minimum"]
    save(smaller, tmp_path / "smaller.safetensors")
    assert torch.equal(first(load(build().eval(), tmp_path / "smaller.safetensors")(fresh)), first(smaller(fresh)))


def test_a_saved_file_still_loads():
    x, expected = torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), torch.load(FORMATS / "model-2-first-token-output.pt")
    small = load(tiny_vit(), FORMATS / "model-2-first-token.pt")
    torch.testing.assert_close(small(x), expected)
    assert macs(small, x) < macs(tiny_vit(), x) and parameters(small) == parameters(tiny_vit())


def test_a_search_shows_it_beside_the_plain_resize():
    dense = timm_vit().eval()
    found = search(dense, images(2), [images(16)], speedups=[1.1], runtime=lambda *call: macs(*call) / 1e9, recover=0)
    cuts = {point.kind: point for point in found.points}
    assert "first token" in cuts["pruned"].cut and cuts["pruned"].metric == pytest.approx(1)
    assert "first token" not in cuts["resize alone"].cut


def test_a_file_of_format_3_still_loads():
    x, expected = torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), torch.load(FORMATS / "model-2-first-token-output.pt")
    dense = load(tiny_vit(), FORMATS / "model-2-first-token.pt")
    small = load(tiny_vit(), FORMATS / "model-3-first-token.pt")
    torch.testing.assert_close(small(x), expected)
    assert macs(small, x) == macs(dense, x) and small.forward_features(x).shape == (1, 17, 8)
