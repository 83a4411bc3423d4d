"""Hub models that are no image classifiers, with a folder of photos or a file of lines."""

import json
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn

import prune_kit
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.origins import FOLDER, TEXT_FILE
from tests.cli.helpers import ROOT
from tests.recipes.samples import write_detector, write_lines, write_photos, write_segmenter, write_text_model

CUT = "--keep_macs 0.7 --recover 0 --report page.html"
PHOTOS = "--data photos --data.num_workers 0"


def parameters(model):
    return sum(map(torch.numel, model.parameters()))


def write_pooling(folder, mode):
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in steps.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{name}": name == mode for name in ("cls_token", "mean_tokens", "max_tokens")}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))


@pytest.mark.parametrize(
    ("write", "metric", "shown"),
    [(write_segmenter, "mIoU", "<i style="), (write_detector, "mAP", 'class="frame"')],
)
def test_an_image_model_is_judged_by_its_task(command, write, metric, shown):
    dense, _ = write(Path("model")), write_photos(Path("photos"))
    said, before = command(f"prune model {PHOTOS} {CUT}"), parameters(dense)
    assert f"{metric} of" in said and "val_acc" not in said
    assert parameters(prune_kit.load(dense, "pruned.pt")) < before
    page = Path("page.html").read_text("utf-8")
    assert f"<td>{metric}</td>" in page and "The worst" in page and shown in page and "<b>" not in page
    assert json.loads(command("inspect pruned.pt --json"))["params"]["dense"] == parameters(dense)
    assert "prune, search or export" in command("validate --ckpt_path pruned.pt", fails=True)


@pytest.mark.parametrize("write", [write_segmenter, write_detector])
def test_photos_get_the_models_own_preprocessing(command, write):
    write(Path("model")), write_photos(Path("photos"), count=3)
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    data = {"class_path": FOLDER, "init_args": {"root": "photos", "num_workers": 0}}
    ((images, _),) = LoadedModel("model", data).feed.calls()
    own = processor(Image.open("photos/00.png"), return_tensors="pt")["pixel_values"][0]
    top = round((own.shape[1] - 16) / 2)
    assert images.shape == (3, 3, 16, 16) and torch.equal(images[0], own[:, top : top + 16])


def test_no_normalisation_is_forced_on_a_model(command):
    write_segmenter(Path("model")), write_photos(Path("photos"), count=3)
    Path("model/preprocessor_config.json").unlink()
    for model, preprocessing in (("model", None), ("torch.nn.Identity", "none")):
        data = {"root": "photos", "num_workers": 0, "image_size": 8, "preprocessing": preprocessing}
        ((images, _),) = LoadedModel(model, {"class_path": FOLDER, "init_args": data}).feed.calls()
        assert 0 <= images.min() < 0.3 and 0.7 < images.max() <= 1


@pytest.mark.parametrize(
    ("kind", "verdict", "shown"),
    [
        ("BertForSequenceClassification", "top class", "glad"),
        ("GPT2ForSequenceClassification", "top class", "glad"),
        ("BertForTokenClassification", "top token", "glad</"),
        ("GPT2LMHeadModel", "top token", 'class="tokens"'),
        ("BertModel", "cosine", "nearest other sample"),
    ],
)
def test_a_text_model_is_judged_by_its_task_and_the_text_stays_text(command, kind, verdict, shown):
    dense, _ = write_text_model(Path("model"), kind), write_lines(Path("lines.txt"))
    before = parameters(dense)
    assert verdict in command(f"prune model --data lines.txt {CUT}")
    assert parameters(prune_kit.load(dense, "pruned.pt")) < before
    page = Path("page.html").read_text("utf-8")
    assert shown in page and "&lt;script&gt; " in page and "<script" not in page
    assert b"script" not in Path("pruned.pt").read_bytes()
    Path("lines.txt").unlink()
    assert json.loads(command("inspect pruned.pt --json"))["params"]["dense"] == parameters(dense)


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens"])
def test_a_sentence_model_pools_as_its_files_say(command, mode):
    dense, lines = write_text_model(Path("model"), "BertModel"), write_lines(Path("lines.txt"), 4)
    write_pooling(Path("model"), mode)
    loaded = LoadedModel("model", {"class_path": TEXT_FILE, "init_args": {"path": "lines.txt"}})
    tokens = dense(**transformers.AutoTokenizer.from_pretrained("model")(lines[0], return_tensors="pt"))[0][0]
    wanted = F.normalize(tokens[0] if mode == "cls_token" else tokens.mean(0), dim=0)
    torch.testing.assert_close(loaded.example.run(loaded.network)["sentence_embedding"][0], wanted)
    before = parameters(dense)
    assert "'sentence_embedding' as embedding" in command("prune model --data lines.txt --keep_macs 0.7 --recover 0")
    assert parameters(prune_kit.load(dense, "pruned.pt")) < before


@pytest.mark.parametrize(
    ("name", "write", "data"),
    [
        ("hub_segmenter", write_segmenter, PHOTOS),
        ("hub_detector", write_detector, f"{PHOTOS} --input_shape [1,3,16,16]"),
        ("hub_text", write_text_model, "--data lines.txt"),
    ],
)
def test_each_hub_config_runs(command, name, write, data):
    write(Path("model")), write_photos(Path("photos")), write_lines(Path("lines.txt"))
    timing = "--runtime tests.cli.test_hub_tasks.seconds_by_flops" * (name != "hub_detector")
    said = command(f"prune {ROOT}/configs/{name}.yaml --init_args '{{arch: model}}' {data} {timing} --recover 0")
    assert "held-out" in said
    assert 0.2 < float(next(line for line in said.splitlines() if line.startswith("MACs")).split()[-1][:-1]) <= 0.8


def seconds_by_flops(model, *args, **kwargs) -> float:
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model(*args, **kwargs)
    return counter.get_total_flops() * 1e-9


class ListsBoxes(nn.Module):
    """Answers as torchvision's detectors do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 5, 1))

    def forward(self, images):
        found = []
        for rows in self.body(torch.stack(list(images))).flatten(2).mT:
            scores, best = rows[:, 4].sigmoid().topk(2)
            boxes = rows[best, :4] + torch.tensor([4, 4, 12, 12])
            found.append({"boxes": boxes, "scores": scores, "labels": torch.zeros(2, dtype=torch.long)})
        return found


def test_a_detector_gets_a_folders_photos_as_a_list(command):
    write_photos(Path("photos"))
    assert "mAP of" in command(f"prune {__name__}.ListsBoxes {PHOTOS} --input_shape [1,3,16,16] {CUT}")
    assert 'class="frame"' in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("prune text --data photos --keep_macs 0.5", "needs a text file"),
        ("prune image --data lines.txt --keep_macs 0.5", "needs a folder of images"),
        ("prune resnet18 --data lines.txt --keep_macs 0.5", "needs a folder of images"),
        ("prune text --data missing.txt --keep_macs 0.5", "missing.txt does not exist"),
        ("prune text --data lines.txt --keep_macs 0.5 --report page.pdf", "must end in .html"),
        ("inspect text --input_shape [1,3,8,8]", "[lines, tokens]"),
        ("inspect tests.cli.test_hub.text_model --data lines.txt", "--data.tokenizer"),
        ("fit text --data photos", "takes text"),
        ("inspect speech", "takes input_values"),
        ("inspect translator", "more than one text"),
        ("inspect bare", "has no tokenizer"),
    ],
)
def test_data_that_does_not_suit_the_model_gets_one_message(command, line, cause):
    write_text_model(Path("text")).save_pretrained("bare")
    write_segmenter(Path("image")), write_photos(Path("photos"), 2), write_lines(Path("lines.txt"))
    transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]).save_pretrained("speech")
    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained("translator")
    assert cause in command(line, fails=True)


def test_one_line_gives_the_int8_file_that_was_timed_and_its_page_shows_that_file(command, monkeypatch):
    write_text_model(Path("model"), "BertModel"), write_pooling(Path("model"), "mean_tokens")
    lines = write_lines(Path("lines.txt"))
    monkeypatch.setattr("prune_kit.tradeoff.files.compare", lambda *_: SimpleNamespace(speedup=2.0))
    said = command("search model --data lines.txt --int8 --speedups [1000] --runtime.threads 1")
    found = json.loads(Path("search/search.json").read_text("utf-8"))
    chosen = found["points"][found["chosen"]]
    assert chosen["kind"] == "int8 alone" and chosen["file_bytes"] == Path("search/model.onnx").stat().st_size
    assert chosen["metric"] < 0.9999 and f"{chosen['metric']:.4f} ±" in Path("search/search.html").read_text("utf-8")
    batch = transformers.AutoTokenizer.from_pretrained("model")(lines[:3], padding=True, return_tensors="pt")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    (vectors,) = onnxruntime.InferenceSession("search/model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    wanted = LoadedModel("search/pruned.pt").network(**inputs)["sentence_embedding"]
    assert F.cosine_similarity(torch.from_numpy(vectors), wanted).min() > 0.95 and "Wrote search/model.onnx" in said


def test_a_pruned_model_is_exported_as_a_folder_with_its_preprocessing(command):
    write_text_model(Path("model"), "BertModel"), write_pooling(Path("model"), "cls_token")
    write_lines(Path("lines.txt"))
    command("prune model --data lines.txt --keep_macs 0.7 --recover 0")
    command("export pruned.pt --output out/small")
    saved, folder = LoadedModel("pruned.pt"), LoadedModel("out/small")
    torch.testing.assert_close(saved.example.run(folder.network), saved.example.run(saved.network))
    assert "exists already" in command("export pruned.pt --output model", fails=True)
    assert "only a model from transformers" in command("export torch.nn.Identity --output small", fails=True)


@pytest.mark.parametrize(
    "lines",
    [
        ["prune model --portable --keep_macs 0.7 {} --output small"],
        [
            f"search model --portable true --speedups [1.3] --runtime {__name__}.seconds_by_flops {{}}",
            "export search/pruned.pt --output small",
        ],
    ],
    ids=["prune", "search"],
)
def test_a_portable_cut_gives_a_folder_for_plain_transformers(command, lines):
    dense, text = write_text_model(Path("model")), write_lines(Path("lines.txt"))[0]
    for line in lines:
        command(line.format("--data lines.txt --recover 0"))
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("small")
    batch = transformers.AutoTokenizer.from_pretrained("small")(text, return_tensors="pt")
    assert plain.config.intermediate_size < dense.config.intermediate_size
    torch.testing.assert_close(LoadedModel("small").network(**batch).logits, plain(**batch).logits)
