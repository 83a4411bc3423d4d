"""A folder from `save_pretrained` opens as the model that was saved, or not at all."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch

import prune_kit
from tests.helpers import relative_error
from tests.storage.pretrained.models import IMAGES, TEXT, bert, build, images, texts, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
T5 = {"vocab_size": 30, "d_model": 16, "d_kv": 2, "d_ff": 16, "num_layers": 1, "num_heads": 32}
CUTS = {
    "widths": (bert, texts, {"keep_macs": 0.6}),
    "blocks": (bert, texts, {"keep_macs": 0.7, "dimensions": "blocks"}),
    "first token": (bert, texts, {"keep_macs": 0.9, "dimensions": "all"}),
    "resize": (
        lambda: build("ResNetForImageClassification", RESNET),
        images,
        {"keep_macs": 0.6, "dimensions": "resolution"},
    ),
    "position table": (
        lambda: build("ViTForImageClassification", IMAGES),
        images,
        {"keep_macs": 0.6, "dimensions": "resolution"},
    ),
    "joined tensors": (lambda: build("Dinov2Model", IMAGES | {"use_swiglu_ffn": True}), images, {"keep_macs": 0.8}),
    "tied tensors": (lambda: build("BertForMaskedLM", TEXT), texts, {"keep_macs": 0.7, "dimensions": "blocks"}),
    "no pooler": (lambda: build("BertModel", TEXT, add_pooling_layer=False), texts, {"keep_macs": 0.6}),
    "numbers like a width": (lambda: build("T5EncoderModel", T5), texts, {"keep_macs": 0.6}),
}


def cut(name):
    make, data, options = CUTS[name]
    batches = data()
    return prune_kit.prune(make(), batches[0], batches, recover=0, verbose=False, **options), data(1)[0]


@pytest.fixture(scope="module")
def without_blocks():
    torch.manual_seed(0)
    return cut("blocks")


@pytest.mark.parametrize("name", CUTS)
def test_it_opens_with_prune_kit_and_never_without(name, tmp_path):
    small, batch = cut(name)
    small.save_pretrained(tmp_path)
    for again in (prune_kit.from_pretrained(tmp_path), prune_kit.load(CUTS[name][0](), tmp_path)):
        assert type(again) is type(small) and repr(again) == repr(small)
        assert torch.equal(again(**batch)[0], small(**batch)[0])
    for kind in (type(small), transformers.AutoModel):
        with pytest.raises(ValueError, match=r"Open it with prune_kit\.from_pretrained"):
            kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == small.config.model_type


def pickled(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_a_file(model, folder):
    prune_kit.save(model, folder / "small.pt")
    return prune_kit.load(bert(), folder / "small.pt").eval()


def from_a_folder(model, folder):
    model.save_pretrained(folder / "first", max_shard_size="10KB")
    return prune_kit.from_pretrained(folder / "first")


@pytest.mark.parametrize("again", [lambda model, _: copy.deepcopy(model), pickled, from_a_file, from_a_folder])
def test_a_copy_saves_its_own_weights_as_safely(again, without_blocks, tmp_path):
    small, batch = without_blocks
    other = again(small, tmp_path)
    other.classifier.bias.data += 1
    other.save_pretrained(tmp_path / "out")
    assert relative_error(prune_kit.from_pretrained(tmp_path / "out")(**batch)[0], small(**batch)[0] + 1) < 1e-6
    with pytest.raises(ValueError, match="this model is pruned"):
        type(small).from_pretrained(tmp_path / "out")


def test_an_inner_model_saves_itself(without_blocks, tmp_path):
    small, batch = without_blocks
    small.bert.save_pretrained(tmp_path)
    assert torch.equal(prune_kit.from_pretrained(tmp_path)(**batch)[0], small.bert(**batch)[0])
    assert "save_pretrained" not in vars(small.config) and "transformers_weights" not in vars(small.config)


def test_a_dense_model_that_is_saved_over_it_opens_as_itself(without_blocks, tmp_path):
    small, batch = without_blocks
    small.save_pretrained(tmp_path)
    (dense := bert()).save_pretrained(tmp_path)
    for open_folder in (prune_kit.from_pretrained, type(dense).from_pretrained):
        assert torch.equal(open_folder(tmp_path)(**batch).logits, dense(**batch).logits)


@pytest.mark.parametrize("name", ["widths", "joined tensors"])
def test_a_folder_with_no_record_opens_by_its_shapes(name, tmp_path):
    small, batch = cut(name)
    type(small).save_pretrained(small, tmp_path)  # as release 0.2.0 wrote it
    assert torch.equal(prune_kit.from_pretrained(tmp_path)(**batch)[0], small(**batch)[0])


def test_the_dtype_and_the_generation_settings_come_back(tmp_path):
    model = build("LlamaForCausalLM", TEXT).bfloat16()
    model.generation_config.max_new_tokens = 7
    prune_kit.prune(model, texts(1)[0], keep_macs=0.7, verbose=False).save_pretrained(tmp_path)
    state = torch.get_rng_state()
    again = prune_kit.from_pretrained(tmp_path)
    assert (again.dtype, again.generation_config.max_new_tokens, again.training) == (torch.bfloat16, 7, False)
    assert torch.equal(torch.get_rng_state(), state)
    other = prune_kit.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    assert other.dtype == torch.float32 and other(**texts(1)[0], output_attentions=True).attentions


def test_faults_are_named(without_blocks, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        prune_kit.from_pretrained(tmp_path)
    without_blocks[0].save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="has no 'device_map'"):
        prune_kit.from_pretrained(tmp_path, device_map="auto")
    record, config = tmp_path / "prune_kit.json", tmp_path / "config.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade prune-kit"):
        prune_kit.from_pretrained(tmp_path)
    record.write_text(record.read_text()[:50])
    with pytest.raises(ValueError, match=r"prune_kit\.json is truncated"):
        prune_kit.from_pretrained(tmp_path)
    record.unlink()
    with pytest.raises(ValueError, match="describes the cut, is missing"):
        prune_kit.from_pretrained(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["MyModel"]}))
    with pytest.raises(ValueError, match=r"MyModel.*prune_kit\.load"):
        prune_kit.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["refused", "portable"])
def test_a_folder_of_format_3_opens(name):
    kept = Path(__file__).parents[2] / "formats" / "earlier"
    ids, expected, count = torch.load(kept / "folder-3-outputs.pt")[name]
    dense, folder = bert(hidden_size=8, intermediate_size=32, max_position_embeddings=10), kept / f"folder-{name}-3"
    for model in (prune_kit.from_pretrained(folder), prune_kit.load(dense, folder)):
        assert model.num_parameters() == count and relative_error(model(ids).logits, expected) < 1e-5
