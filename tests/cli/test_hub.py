"""Models from timm and transformers, and plain folders of photos, in every command."""

import argparse
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import prune_kit
from prune_kit.cli.loaded import LoadedModel
from prune_kit.model.nested import logits_of
from prune_kit.recipes import ImageClassifier, ImageFolder
from tests.cli.helpers import row
from tests.recipes.samples import write_images, write_timm, write_transformers

QUIET = "--trainer.enable_progress_bar false --trainer.accelerator cpu --data.num_workers 0"
PRUNE = "--keep_macs 0.7 --recover 0 --data.num_workers 0"
each_library = pytest.mark.parametrize("write", [write_timm, write_transformers])


def loss_of(model, classes):
    data = ImageFolder(root="photos", classes=classes, preprocessing="model", num_workers=0)
    data.setup("fit")
    ((images, labels),) = data.val_dataloader()
    return pytest.approx(torch.nn.functional.cross_entropy(logits_of(model(images)), labels).item(), abs=1e-4)


@each_library
def test_prune_scores_by_the_models_own_labels_and_its_file_needs_no_flags(command, write):
    dense = write(Path("model"))
    write_images(Path("photos"), count=10)
    table = command(f"prune model --data photos {PRUNE} --metric val_loss")
    assert float(row(table, "val_loss")[0]) == loss_of(dense, ["red", "green", "blue"])
    small = prune_kit.load(dense, "pruned.pt")
    scored = command(f"validate --ckpt_path pruned.pt {QUIET} --trainer.logger false").replace("│", "")
    assert float(scored.partition("val_loss")[2].split()[0]) == loss_of(small, ["red", "green", "blue"])
    shutil.rmtree("photos")
    summary = json.loads(command("inspect pruned.pt --json"))
    assert summary["params"]["dense"] == sum(map(torch.numel, small.parameters()))


def test_prune_needs_no_labels(command):
    write_timm(Path("model"))
    write_images(Path("photos"), ["white", "black"])
    with pytest.warns(UserWarning, match="no class called 'black'.*labels are not used"):
        tables = [command(f"prune model --data photos {PRUNE}")]
    tables.append(command(f"prune model --data=photos/white {PRUNE} --output small.safetensors"))
    assert not any("val_acc" in table or "not refitted" in table for table in tables)
    assert "no class folders" in command("fit --model model --data photos/white", fails=True)
    assert "no class called 'black'" in command("validate --model model --data photos", fails=True)
    said = command(f"prune model --data photos/white {PRUNE} --calibration_batches 0")
    assert "not refitted" in said and "--data" not in said


@each_library
def test_fit_trains_a_new_head_whose_classes_keep_their_numbers(command, write):
    dense = write(Path("model"))
    write_images(Path("photos"), ["black", "gray", "red", "white"], count=2)
    options = "--model.lr 1e-9 --trainer.max_epochs 1 --trainer.logger false --pruning.keep_macs 1"
    command(f"fit --model model --data photos {QUIET} {options}")
    tuned = prune_kit.load(ImageClassifier(arch="model", num_classes=4), "pruned.pt").eval()
    torch.testing.assert_close(next(tuned.parameters()), next(dense.parameters()))
    shutil.rmtree("photos/black")
    scored = command(f"validate --ckpt_path pruned.pt --data photos {QUIET} --trainer.logger false").replace("│", "")
    assert float(scored.partition("val_loss")[2].split()[0]) == loss_of(tuned, ["black", "gray", "red", "white"])
    write_images(Path("photos"), ["pink"])
    assert "no class called 'pink'" in command("validate --ckpt_path pruned.pt", fails=True)


def test_the_training_commands_also_take_the_model_first(command):
    dense = write_timm(Path("model"))
    write_images(Path("photos"))
    scored = command(f"validate model --data photos {QUIET} --trainer.logger false").replace("│", "")
    assert float(scored.partition("val_loss")[2].split()[0]) == loss_of(dense, ["red", "green", "blue"])
    assert "unrecognized arguments: configs/digits.yaml" in command("fit configs/digits.yaml", fails=True)


def test_a_hub_name_is_fetched_by_its_library(command, monkeypatch):
    dense = write_timm(Path("cache"))

    def download(repo_id, filename, **_):
        if repo_id != "timm/tiny.a1_in1k":
            raise OSError("404")
        return str(Path("cache", filename))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    torch.testing.assert_close(LoadedModel("timm/tiny.a1_in1k").network.state_dict(), dense.state_dict())
    assert "no local file or folder" in command("inspect timm/other", fails=True)


def test_no_code_of_a_models_own_is_run(command):
    write_transformers(Path("model"))
    config = json.loads(Path("model/config.json").read_text())
    Path("model/own.py").write_text("open('imported', 'w').close()")
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    Path("model/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert "runs no remote code" in command("inspect model", fails=True)
    Path("model/config.json").write_text(json.dumps(config))
    assert type(LoadedModel("model").network) is transformers.ViTForImageClassification
    assert not Path("imported").exists()


def test_a_pruned_folder_is_given_as_the_model_or_as_weights(command):
    images = torch.randn(1, 3, 12, 12)
    small = prune_kit.prune(write_transformers(Path("model")), images, keep_macs=0.7)
    small.save_pretrained("small")
    with pytest.warns(UserWarning, match="no preprocessor_config"):
        assert torch.equal(LoadedModel("small").network(images).logits, small(images).logits)
    assert torch.equal(LoadedModel("model", weights="small").network(images).logits, small(images).logits)


def text_model():
    return torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 2))


def test_a_text_model_is_told_apart(command):
    assert "token ids" in command("inspect tests.cli.test_hub.text_model --input_shape [1,8]", fails=True)


def test_paths_and_namespaces_among_the_hyperparameters(command):
    own = "--model tests.cli.project.Module --data tests.cli.project.Data --trainer.enable_progress_bar false"
    command(f"fit {own} --trainer.max_epochs 1 --trainer.logger false --trainer.devices 1")
    checkpoint = torch.load(path := next(Path().rglob("*.ckpt")))
    checkpoint["hyper_parameters"] |= {"root": Path("data"), "args": argparse.Namespace(rate=0.1)}
    torch.save(checkpoint, "run.ckpt")
    command("report run.ckpt")
    assert "net.3" in Path("report.html").read_text("utf-8")
    path.unlink()
    command(f"fit {own} --trainer.max_epochs 2 --trainer.logger false --trainer.devices 1 --ckpt_path run.ckpt")
    assert torch.load(next(Path("checkpoints").glob("*.ckpt")))["epoch"] == 1


def test_a_folder_given_as_arch_is_found_from_elsewhere(command, monkeypatch):
    write_timm(Path("model"))
    write_images(Path("photos"))
    options = "--trainer.max_epochs 1 --trainer.logger false --pruning.keep_macs 1 --pruning.verbose false"
    command(f"fit --model.arch model --data photos {QUIET} {options}")
    monkeypatch.chdir("photos")
    assert "val_acc" in command(f"validate --ckpt_path ../pruned.pt --data . {QUIET} --trainer.logger false")
    assert "nor a folder with a config.json" in command("fit --model.arch model", fails=True)


@pytest.mark.parametrize("name", ["empty", "./missing"])
def test_a_folder_with_no_model_is_not_taken_for_a_class(command, name):
    Path("empty").mkdir()
    assert "nor a folder with a config.json" in command(f"fit --model {name}", fails=True)


@pytest.mark.parametrize("model", ["model", "squeezenet1_1"])
def test_photos_take_the_input_shape(command, model):
    write_timm(Path("model"))
    write_images(Path("photos"))
    options = "--keep_macs 0.7 --calibration_batches 0 --data.num_workers 0"
    command(f"prune {model} --data photos --input_shape [1,3,32,48] {options}")
    for shape, size in ((None, (32, 48)), ([1, 3, 56, 40], (56, 40))):
        images, _ = next(LoadedModel("pruned.pt", input_shape=shape).feed.calls())
        assert images.shape[2:] == size


def test_photos_take_the_classifiers_shape(command):
    write_images(Path("photos"))
    data = "{class_path: prune_kit.recipes.ImageFolder, init_args: {root: photos, num_workers: 0}}"
    Path("run.yaml").write_text(f"model: {{arch: squeezenet1_1, image_shape: [3, 32, 48]}}\ndata: {data}")
    assert next(LoadedModel("run.yaml").feed.calls())[0].shape[2:] == (32, 48)


@pytest.mark.parametrize("line", ["fit --config run.yaml", "inspect run.yaml"])
@pytest.mark.parametrize("folder", ["photos", "./photos"])
def test_a_config_that_names_a_bare_folder_is_told_the_form(command, line, folder):
    write_images(Path("photos"))
    Path("run.yaml").write_text(f"data: {folder}")
    advice = command(line, fails=True).partition("is written as ")[2]
    Path("run.yaml").write_text(advice.replace("FOLDER", folder))
    assert LoadedModel("run.yaml").data.root.samefile("photos")
