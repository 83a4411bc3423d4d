"""However a cut model is called, copied, traced or loaded, it gives one result, or it raises."""

import copy
import io
import pickle
from functools import cache

import onnxruntime
import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.checkpoint import checkpoint

from prune_kit import export, load, prune, save
from prune_kit.surgery.edits import Resize
from prune_kit.surgery.plan import Plan, module_edits
from tests.dimensions.models import UNet, layer, smooth
from tests.dimensions.test_blocks import TINY, Plus, timm_vit
from tests.helpers import macs, relative_error, same_state

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(layer(3, 8), Plus(layer(8, 8)), Plus(layer(8, 8))), nn.Linear(8, 5)

    def encode(self, x):
        return self.body(x.float())

    def decode(self, maps):
        return self.head(maps.mean((2, 3)))

    def forward(self, x):
        return self.decode(self.encode(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.vit = timm_vit()

    def encode(self, x):
        return self.vit.forward_features(x.float())

    def decode(self, tokens):
        return self.vit.forward_head(tokens)

    def forward(self, x):
        return self.vit(x.float())


class Holder(LightningModule):
    def __init__(self, build):
        super().__init__()
        self.network = build()

    def forward(self, x):
        return self.network(x)


CUTS = {
    "blocks": (Classifier, ["blocks"], 0.7),
    "first token": (Transformer, ["blocks", "channels"], 0.9),
    "resolution": (Classifier, ["resolution"], 0.6),
    "resolution of patches": (Transformer, ["resolution"], 0.6),
    "resolution of maps": (UNet, ["resolution"], 0.6),
    "upsampling": (UNet, ["upsampling"], 0.7),
    "upsampling and resolution": (UNet, ["resolution", "upsampling"], 0.03),
}


@cache
def cut(name):
    build, dimensions, keep = CUTS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        options = {"keep_macs": keep, "dimensions": dimensions, "recover": 0, "verbose": False}
        return prune(Holder(build).eval(), smooth(1), [smooth(8)], **options)


def reloaded(contents, fresh, path):
    torch.save(contents, path)
    return load(fresh.eval(), path)


def through_a_file(small, fresh, path):
    save(small, path)
    return load(fresh.eval(), path)


def exported(small, x):
    torch.export.save(torch.export.export(small, (x,)), file := io.BytesIO())
    return torch.export.load(file).module()


def compiled(small):
    torch.compiler.reset()
    return torch.compile(small, backend="eager", fullgraph=True)


# Each takes the cut module, an input, a full-size module and a path, and gives a function to call.
DOORS = {
    "forward": lambda small, *_: small.forward,
    "inner network": lambda small, *_: small.network,
    "inner forward": lambda small, *_: small.network.forward,
    "other methods": lambda small, *_: lambda x: small.network.decode(small.network.encode(x)),
    "torch.fx": lambda small, *_: torch.fx.symbolic_trace(nn.Sequential(small.network)),
    "torch.fx of the network": lambda small, *_: torch.fx.symbolic_trace(small.network),
    "torch.export": lambda small, x, *_: exported(small.network, x),
    "torch.compile": lambda small, *_: compiled(small.network),
    "copy": lambda small, *_: copy.deepcopy(small),
    "pickle": lambda small, *_: pickle.loads(pickle.dumps(small)),
    "file": lambda small, _, fresh, path: through_a_file(small, fresh, path),
    "file into the network": lambda small, _, fresh, path: through_a_file(small, fresh.network, path),
    "state_dict": lambda small, _, fresh, path: reloaded(small.network.state_dict(), fresh, path),
    "plain dict": lambda small, _, fresh, path: reloaded(dict(small.state_dict()), fresh, path),
}
AROUND_THE_SCALING = ("other methods", "torch.fx", "torch.fx of the network")


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("name", CUTS)
def test_every_door_gives_the_same_result_or_says_why_not(name, door, tmp_path):
    small, x, build = cut(name), smooth(2), CUTS[name][0]

    def through():
        return DOORS[door](small, x, Holder(build), tmp_path / "small.pt")(x)

    if build is UNet and door in AROUND_THE_SCALING:
        with pytest.raises(RuntimeError, match=r"prune_kit.*torch\.export"):
            through()
    elif (name, door) == ("blocks", "plain dict"):
        with pytest.raises(ValueError, match="the file has no"):
            through()
    else:
        assert relative_error(through(), small(x)) < 1e-5


@pytest.mark.parametrize("name", CUTS)
def test_bytes_take_the_same_way_as_floats(name):
    small, pixels = cut(name), (smooth(2).sigmoid() * 255).to(torch.uint8)
    assert macs(small, pixels) == macs(small, pixels.float()) < macs(Holder(CUTS[name][0]), pixels)
    assert relative_error(small(pixels), small(pixels.float())) < 0.02  # the smaller image is rounded to bytes


@pytest.mark.parametrize("name", CUTS)
def test_a_copy_runs_on_its_own_weights_and_its_edits_can_be_undone(name):
    small, x = cut(name), smooth(1)
    before, twin, fresh = small(x), copy.deepcopy(small), Holder(CUTS[name][0]).eval()
    twin.load_state_dict(small.state_dict())
    for weight in twin.parameters():
        weight.detach().mul_(0.5)
    assert torch.equal(small(x), before) and relative_error(twin(x), before) > 0.1

    plan, state, expected = module_edits(small), copy.deepcopy(fresh.state_dict()), fresh(x)
    modules = dict(fresh.named_modules())
    plan.apply(fresh)
    plan.undo(fresh, lambda _, tensor: tensor, modules.get)
    assert not module_edits(fresh).edits and same_state(fresh, state) and torch.equal(fresh(x), expected)
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in fresh.modules())


@pytest.mark.parametrize(("name", "suffix"), [("resolution", "pt2"), ("resolution of maps", "onnx")])
def test_a_file_with_free_sizes_leaves_an_image_that_is_small_already(name, suffix, tmp_path):
    small = cut(name).network
    export(small, smooth(2), path := tmp_path / f"small.{suffix}", dynamic=True)
    height, width = module_edits(small).edits[0].after
    for x in (torch.randn(2, 3, height, width), torch.randn(2, 3, height, 48)):
        if suffix == "onnx":
            output = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0])
        else:
            output = torch.export.load(path).module()(x)
        assert relative_error(output, small(x)) < 1e-5


def test_a_resize_that_an_earlier_release_put_around_the_network_goes_into_it(tmp_path):
    Plan((Resize("", (32, 32), (20, 20)),)).apply(saved := Holder(Classifier).eval())
    inner, x = through_a_file(saved, Classifier(), tmp_path / "small.pt"), smooth(2)
    assert torch.equal(inner(x), saved(x)) and macs(inner, x) == macs(saved, x)


@pytest.mark.parametrize("damage", [{"scale": (1, 0)}, {"outputs": ({"kind": "map"},)}, {"guarded": 3}], ids=str)
def test_an_edit_that_no_cut_makes_is_refused(damage, tmp_path):
    save(cut("upsampling"), path := tmp_path / "small.pt")
    contents = torch.load(path)
    contents["edits"][0] |= damage
    with pytest.raises(ValueError, match="no cut makes"):
        reloaded(contents, fresh := Holder(UNet), path)
    assert not module_edits(fresh).edits


def test_weights_for_another_resolution_are_refused():
    state = dict(cut("resolution of maps").state_dict())
    for other in (Holder(UNet), copy.deepcopy(cut("upsampling"))):
        with pytest.raises(RuntimeError, match=r"_prune_kit_record|another resolution"):
            other.load_state_dict(state)


@pytest.mark.parametrize("name", ["resolution of maps", "first token"])
def test_activation_checkpointing_gives_the_same_gradients(name):
    small, twin, x = copy.deepcopy(cut(name)), copy.deepcopy(cut(name)), smooth(2)
    part = twin.network.downs[0] if name == "resolution of maps" else twin.network.vit.blocks[-1]
    part.forward = lambda *args, run=part.forward, **kwargs: checkpoint(run, *args, use_reentrant=False, **kwargs)
    for model in (small, twin):
        model(x).square().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (small, twin)))


def test_hidden_states_are_whole_after_a_first_token_cut():
    dense = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **TINY)).eval()
    ids = torch.randint(50, (16, 6))
    small = prune(dense, ids[:2], [ids], keep_macs=0.9, dimensions=["blocks", "channels"], recover=0, verbose=False)
    assert macs(small, ids) < 0.9 * macs(dense, ids)
    for states in (lambda one: one(ids, output_hidden_states=True).hidden_states[-1], lambda one: one.bert(ids)[0]):
        assert relative_error(states(small), states(dense)) < 1e-5


@pytest.mark.parametrize("useless", [0, 1])
def test_a_decoder_that_lost_blocks_generates_alike_with_its_cache_and_without(useless):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False, initializer_range=0.3)
    dense, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 32, (16, 8))
    dense.model.layers[useless].self_attn.o_proj.weight.data *= 1e-3
    small = prune(dense, ids[:2], [ids], keep_macs=0.88, dimensions=["blocks"], recover=0, verbose=False)
    assert hasattr(small.model.layers[0].self_attn, "q_proj")
    assert not (useless and hasattr(small.model.layers[1].self_attn, "q_proj"))
    mask = (torch.arange(8) >= torch.tensor([[3], [0]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    assert torch.equal(*(small.generate(ids[:2], use_cache=use, **options) for use in (True, False)))
