"""With portable=True, plain transformers opens the folder as the pruned model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.graph.tape import Tape
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.recovery.replay import PRUNED, Replay
from prune_kit.surgery.equivalence import ShrinkError
from tests.helpers import parameters, relative_error
from tests.storage.pretrained.models import IMAGES, TEXT, bert, build, images, texts, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICKLY = {"portable": True, "recover": 0, "effort": "quick"}


def reopened(small, folder, batch):
    """By plain transformers, which must find every weight in its place, and give the same result."""
    small.eval().save_pretrained(folder)
    plain, found = type(small).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    assert relative_error(plain(**batch)[0], small(**batch)[0]) < 1e-5 and parameters(plain) == parameters(small)
    return plain


def cut(model, batches, **options):
    return prune_kit.prune(model, batches[0], batches, verbose=False, **QUICKLY | options)


def idle(model, layers):
    """These layers add nothing, so they are the ones to go."""
    with torch.no_grad():
        for index in layers:
            for name, weight in model.bert.encoder.layer[index].named_parameters():
                weight.mul_(1e-3 if "output.dense" in name else 1)
    return model


GPT2 = {"vocab_size": 30, "n_embd": 16, "n_layer": 3, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = TEXT | {"num_key_value_heads": 1}
T5 = {"vocab_size": 30, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 3], "layer_type": "basic"}
WIDTHS = {
    "one MLP width": ("BertForMaskedLM", TEXT, {}, {"intermediate_size"}),
    "an unset width": ("GPT2LMHeadModel", GPT2, {}, {"n_inner"}),
    "query heads": ("LlamaForCausalLM", GROUPED, {"dimensions": "heads", "keep_macs": 0.92}, {"num_attention_heads"}),
    "heads of both kinds": (
        "LlamaForCausalLM",
        TEXT,
        {"dimensions": "heads", "keep_macs": 0.9},
        {"num_attention_heads", "num_key_value_heads"},
    ),
    "heads and channels": ("T5EncoderModel", T5, {"keep_macs": 0.5}, {"d_ff", "num_heads"}),
    "stages": ("ResNetForImageClassification", RESNET, {"keep_macs": 0.4}, {"embedding_size", "hidden_sizes"}),
}


def changed_fields(model, plain):
    before, after = model.config.to_dict(), plain.config.to_dict()
    return {key for key in before if before[key] != after[key]} - {"architectures", "dtype", "_name_or_path"}


@pytest.mark.parametrize("name", WIDTHS)
def test_widths_that_the_config_describes(name, tmp_path):
    kind, fields, options, expected = WIDTHS[name]
    model, batch = build(kind, fields), (images if "Image" in kind else texts)(1)[0]
    options = {"keep_macs": 0.7} | options
    pruner = prune_kit.Pruner(copy.deepcopy(model), batch, portable=True, **options)
    for progress in (0.5, 1.0):
        pruner.step(progress)
    macs = pruner.summary()["macs"]
    assert macs["kept"] <= options["keep_macs"] * macs["dense"]
    assert changed_fields(model, reopened(pruner.shrink(), tmp_path, batch)) == expected


def test_each_layer_keeps_its_own_best_channels_and_the_budget_is_used():
    model, batch = bert(), texts(1)[0]
    with torch.no_grad():
        for index, layer in enumerate(model.bert.encoder.layer):
            layer.intermediate.dense.weight[index * 16 : index * 16 + 32] *= 100
    pruner = prune_kit.Pruner(copy.deepcopy(model), batch, keep_macs=0.72, portable=True)
    pruner.step(1.0)
    for index, (ours, dense) in enumerate(zip(pruner.shrink().bert.encoder.layer, model.bert.encoder.layer)):
        assert torch.equal(ours.intermediate.dense.weight, dense.intermediate.dense.weight[index * 16 :][:32])
    assert "no field of the config" in pruner.protected["bert.encoder.layer.0.attention.self.query"]


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    model, batches = idle(bert(num_hidden_layers=4), [1]), texts()
    for layer in model.bert.encoder.layer:  # half of the channels do nothing either
        layer.output.dense.weight.data[:, ::2] = 0
    return model, cut(model, batches, keep_macs=0.54, dimensions="all"), batches[0]


def test_whole_layers_mix_with_one_width(mixed, tmp_path):
    model, small, batch = mixed
    plain = reopened(small, tmp_path, batch)
    assert (plain.config.num_hidden_layers, plain.config.intermediate_size) == (3, 32)
    assert relative_error(plain(**batch).logits, model(**batch).logits) < 0.01
    assert (small.config.num_hidden_layers, model.config.intermediate_size) == (4, 64)
    assert "prune_kit" not in (tmp_path / "config.json").read_text()
    assert reopened(small.bert, tmp_path / "inner", batch).config.num_hidden_layers == 3


def test_every_other_way_to_open_it_gives_the_same(mixed, tmp_path):
    _, small, batch = mixed
    small.save_pretrained(tmp_path / "out")
    prune_kit.save(small, tmp_path / "small.safetensors")
    loaded = [prune_kit.load(bert(num_hidden_layers=4), tmp_path / name) for name in ("out", "small.safetensors")]
    for place, other in enumerate([*loaded, prune_kit.from_pretrained(tmp_path / "out"), copy.deepcopy(small)]):
        assert torch.equal(other(**batch).logits, small(**batch).logits)
        assert reopened(other, tmp_path / str(place), batch).config.num_hidden_layers == 3


def test_the_live_model_takes_its_own_folder_back_as_a_trainer_resumes(mixed, tmp_path):
    _, small, batch = mixed
    small.save_pretrained(tmp_path, state_dict=small.state_dict(), save_original_format=False)
    for state in (load_file(tmp_path / "model.safetensors"), small.state_dict()):
        other = copy.deepcopy(small)
        for weight in other.parameters():
            weight.data.zero_()
        other.load_state_dict(state)
        assert torch.equal(other(**batch).logits, small(**batch).logits)


def test_a_second_cut_is_portable_only_if_asked(mixed, tmp_path):
    _, small, batch = mixed
    again = reopened(cut(small, texts(), keep_macs=0.55, dimensions="all"), tmp_path, batch)
    assert parameters(again) < parameters(small)
    free = prune_kit.prune(small, batch, keep_macs=0.6, verbose=False)
    free.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="this model is pruned"):
        type(small).from_pretrained(tmp_path)
    assert torch.equal(prune_kit.from_pretrained(tmp_path)(**batch).logits, free(**batch).logits)
    with pytest.raises(ValueError, match="needs a model that its config describes"):
        prune_kit.Pruner(free, batch, keep_macs=0.5, portable=True)


def test_a_decoder_keeps_each_layers_own_window_and_generates_alike(tmp_path):
    kinds = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"]
    fields = {"num_hidden_layers": 4, "layer_types": kinds, "use_sliding_window": True, "sliding_window": 3}
    model, batches = build("Qwen2ForCausalLM", GROUPED | fields), texts()
    for index, factor in ((1, 1e-4), (2, 1e-2)):  # the cache needs the first layer with a window
        for layer in (model.model.layers[index].self_attn.o_proj, model.model.layers[index].mlp.down_proj):
            layer.weight.data *= factor
    small = cut(model, batches, keep_macs=0.8, dimensions="blocks")
    plain = reopened(small, tmp_path, batches[0])
    assert plain.config.layer_types == ["full_attention", "sliding_attention", "sliding_attention"]
    settings = {"max_new_tokens": 3, "num_beams": 2, "output_logits": True, "return_dict_in_generate": True}
    settings["attention_mask"] = (torch.arange(10) >= torch.arange(8)[:, None]).long()
    logits = [
        torch.stack(one.generate(**batches[0], **settings, use_cache=use_cache).logits)
        for one, use_cache in ((plain, False), (plain, True), (small, True))
    ]
    assert max(relative_error(one, logits[0]) for one in logits) < 1e-5


def test_layers_that_depend_on_their_place_go_only_from_the_end():
    model = build("GPT2LMHeadModel", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "initializer_range": 0.5})
    pruner = prune_kit.Pruner(model, texts(1)[0], keep_macs=0.8, dimensions="blocks", portable=True)
    assert [block["name"] for block in pruner.summary()["blocks"]] == ["transformer.h.2"]
    assert "gives other results" in pruner.protected["transformer.h.1 (block)"]


def test_a_field_that_also_changes_the_results_is_left_alone(monkeypatch):
    layer = transformers.models.bert.modeling_bert.BertIntermediate
    build_layer = layer.__init__

    def scaled_by_width(self, config):
        build_layer(self, config)
        self.intermediate_act_fn = nn.LeakyReLU(8 / config.intermediate_size)

    monkeypatch.setattr(layer, "__init__", scaled_by_width)
    with pytest.raises(ValueError, match=r"with a smaller intermediate_size, the model .* gives other results"):
        prune_kit.Pruner(bert(), texts(1)[0], keep_macs=0.7, portable=True)


def test_the_final_cut_is_proven_too():
    pruner = prune_kit.Pruner(model := bert(), texts(1)[0], keep_macs=0.7, portable=True)
    pruner.step(1.0)
    model.config.hidden_act = "tanh"
    with pytest.raises(ShrinkError, match=r"intermediate_size.*gives other results"):
        pruner.shrink()


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert, self.head = build("BertModel", TEXT, add_pooling_layer=False), nn.Linear(16, 3)

    def forward(self, input_ids):
        return self.head(self.bert(input_ids).last_hidden_state.mean(1))


def test_the_masked_model_inside_a_wrapper_is_the_one_that_is_saved(tmp_path):
    model, batches = Pooled().eval(), texts()
    for weight in model.parameters():  # norms that do something
        weight.data += 0.2 * torch.randn_like(weight)
    pruner = prune_kit.Pruner(model, batches[0], keep_macs=0.4, dimensions="blocks", **QUICKLY)
    pruner.step(1.0, calibration=batches)
    pruner.shrink().bert.save_pretrained(tmp_path)
    plain = transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert plain.config.num_hidden_layers == 1
    assert relative_error(plain(**batches[0])[0], model.bert(**batches[0])[0]) < 1e-5


def test_a_search_hands_over_portable_models(tmp_path):
    model, batches = bert(), texts()
    runtime = {"runtime": lambda network, **_: parameters(network.bert.encoder) * 1e-6}
    found = prune_kit.search(model, batches[0], batches, speedups=[2.0], **runtime, **QUICKLY)
    plain = reopened(found.points[-1].model, tmp_path, batches[0])
    assert parameters(plain.bert.encoder) <= parameters(model.bert.encoder) / 2


class Tuned(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0).train()

    def forward(self, ids):
        return self.network(ids).logits

    def training_step(self, ids):
        return F.cross_entropy(self(ids), ids[:, 0] % 2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


@pytest.mark.parametrize("shrink", [False, True])
def test_the_callback_trains_on_and_resumes(shrink, tmp_path):
    loader = DataLoader(torch.randint(3, 30, (32, 10)), 8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}

    def fit(epochs, start=None):
        options = {"dimensions": "all", "start_epoch": 0, "end_epoch": 1, "shrink_at_target": shrink, "verbose": False}
        trainer = Trainer(max_epochs=epochs, callbacks=PruningCallback(keep_macs=0.3, **options, **QUICKLY), **quiet)
        trainer.fit(module := Tuned(), loader, ckpt_path=start)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module

    fit(2)
    live, batch = fit(3, tmp_path / "2.ckpt").network.eval(), texts(1)[0]
    plain = reopened(prune_kit.load(Tuned(), tmp_path / "3.ckpt").network, tmp_path / "out", batch)
    assert plain.config.num_hidden_layers < 3
    assert relative_error(plain(**batch).logits, live(**batch).logits) < 1e-5


def test_what_can_not_be_portable_is_refused_at_the_start():
    batch = texts(1)[0]
    with pytest.raises(ValueError, match="needs a Hugging Face model"):
        prune_kit.Pruner(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.ones(2, 4), sparsity=0.5, portable=True)
    with pytest.raises(ValueError, match=r"(?s)out of reach.*add 'blocks' to `dimensions`"):
        prune_kit.Pruner(bert(), batch, keep_macs=0.2, portable=True)
    with pytest.raises(ValueError, match="resolution: portable=True"):
        prune_kit.Pruner(build("ViTModel", IMAGES), images(1)[0], keep_macs=0.5, dimensions="resolution", portable=True)
    with pytest.raises(TypeError, match="True or False"):
        prune_kit.Pruner(bert(), batch, keep_macs=0.7, portable="yes")
    (model := bert()).classifier = nn.Linear(16, 5)
    with pytest.raises(ValueError, match=r"classifier\.weight has the shape \[5, 16\]"):
        prune_kit.Pruner(model, batch, keep_macs=0.7, portable=True)


def test_a_field_that_names_the_last_layer_follows(tmp_path):
    model, batches = build("Dinov2ForImageClassification", IMAGES | {"patch_size": 16}), images()
    plain = reopened(cut(model, batches, keep_macs=0.9, dimensions="blocks"), tmp_path, batches[0])
    assert (plain.config.num_hidden_layers, plain.config.out_features) == (2, ["stage2"])


def test_a_refit_sees_the_model_without_the_norms_of_its_removed_layers():
    model, call = bert(), Example(kwargs=texts(1)[0])
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    tape, tensors = Tape(model, call), dict(model.named_parameters()) | dict(model.named_buffers())
    replay = Replay(tape, call, model, (tensors, tensors), ["bert.encoder.layer.1"])
    replay.run_to(len(tape.steps))
    del model.bert.encoder.layer[1]
    assert relative_error(replay.values[PRUNED][tape.outputs[0]], call.run(model).logits) < 1e-5


def test_the_weights_of_a_model_that_bypasses_layers_never_load_as_the_dense_model(tmp_path):
    batches, options = texts(4), {"keep_macs": 0.7, "dimensions": "blocks", **QUICKLY}
    prune_kit.Pruner(live := bert(), batches[0], **options).step(1.0, calibration=batches)
    with pytest.raises(RuntimeError, match="_prune_kit_record"):
        bert().load_state_dict(dict(live.state_dict()))
    live.load_state_dict(live.state_dict())
    torch.save(dict(live.state_dict()), tmp_path / "plain.pt")
    loaded = prune_kit.load(bert(), tmp_path / "plain.pt").eval()
    assert relative_error(loaded(**batches[0]).logits, live(**batches[0]).logits) < 1e-5
    assert Options.parse(options).live_dimensions == ["blocks"]  # so ddp_spawn is refused
