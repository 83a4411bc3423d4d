"""Labels are used only where they fit the model, and a metric comes with its sample count."""

import json
from pathlib import Path

import pytest
import torch

from prune_kit.recipes import ImageClassifier, ImageFolder
from tests.cli.helpers import row
from tests.recipes.samples import write_images

PROJECT = "tests.cli.project."
CUT = "--keep_macs 0.8 --recover 0"
PHOTOS = "--data photos --data.num_workers 0 --input_shape [1,3,8,8]"


def always_first(outputs):
    return f"{PROJECT}always_first --init_args '{{outputs: {outputs}, channels: 3}}'"


def test_a_few_batches_of_sorted_validation_data_give_the_true_score(command):
    said = command(f"prune {PROJECT}always_first --data {PROJECT}Sorted {CUT} --val_batches 1")
    assert float(row(said, "val_acc")[0]) == pytest.approx(1 / 4, abs=1 / 8)
    assert "val_acc is from 8 validation samples. That is too few" in said


def test_the_start_of_a_folders_validation_and_test_data_has_every_class(tmp_path):
    colours = ["red", "green", "blue", "black", "white", "gray"]
    for split in ("train", "val", "test"):
        write_images(tmp_path / split, colours, count=6)
    data = ImageFolder(root=str(tmp_path), batch_size=9, image_size=4, num_workers=0)
    data.setup("test")
    for loader in (data.val_dataloader(), data.test_dataloader(), data.calibration_dataloader()):
        labels = [batch[1] for batch in loader]
        assert len(labels[0].unique()) == 6 and torch.cat(labels).bincount().tolist() == [6] * 6


def test_folders_are_no_labels_for_another_number_of_outputs(command):
    write_images(Path("photos"), count=10)
    assert "val_acc is from 2 validation" in command(f"prune {always_first(2)} {PHOTOS} {CUT} --output two.pt")
    with pytest.warns(UserWarning, match="not used, since the model has 10 classes with no names, and the data has 2"):
        said = command(f"prune {always_first(10)} {PHOTOS} {CUT}")
    assert "val_acc" not in said and "top class" in said
    with pytest.warns(UserWarning, match="labels are not used"):
        result = json.loads(command(f"sensitivity {always_first(10)} {PHOTOS} --plot null --json"))
    assert (result["metric"], result["baseline"], result["samples"]) == ("agreement", 1, 18)


def test_a_file_of_weights_names_its_classes(command):
    write_images(Path("photos"), count=5)
    command(f"prune {always_first(2)} {PHOTOS} {CUT}")
    Path("photos/blue").rename("photos/work")
    with pytest.warns(UserWarning, match="no class called 'work'"):
        assert "val_acc" not in command(f"prune {always_first(2)} --weights pruned.pt {PHOTOS} {CUT}")


def test_validate_refuses_folders_that_are_not_one_for_each_output(command):
    write_images(Path("photos"))
    torch.save(ImageClassifier(arch="squeezenet1_1", num_classes=10).state_dict(), "weights.pt")
    model = "--model.arch squeezenet1_1 --model.num_classes 10 --ckpt_path weights.pt"
    assert "no class called 'blue'" in command(f"validate {model} --data photos", fails=True)


@pytest.mark.parametrize(
    ("model", "data", "flags"),
    [("denoiser", "Pictures", ""), ("denoiser", "Data", ""), ("network", "Data", "--task regression")],
)
def test_a_network_that_is_no_classifier_is_judged_by_its_task(command, model, data, flags):
    said = command(f"prune {PROJECT}{model} --data {PROJECT}{data} {CUT} {flags}")
    assert "val_acc" not in said and "On 8 held-out samples, the outputs explain" in said


def test_a_search_says_how_many_samples_its_metric_rests_on(command):
    options = "--speedups [2] --round_to 1 --recover 0 --runtime tests.cli.test_verbs.seconds_by_macs --val_batches 3"
    assert "on 48 held-out samples" in command(f"search {PROJECT}Module --data {PROJECT}Data {options}")


def test_the_training_commands_say_how_many_samples_their_metrics_rest_on(command):
    run = f"--model {PROJECT}Module --data {PROJECT}Data --trainer.logger false --trainer.devices 1"
    assert "from 64 validation samples.\n" in command(f"fit {run} --trainer.max_epochs 2 --pruning.keep_macs 1")
    assert "from 16 validation samples. That is too few" in command(f"validate {run} --trainer.limit_val_batches 1")


def test_a_search_does_not_go_by_an_accuracy_that_cannot_fall(command):
    options = "--speedups [1.5] --round_to 1 --recover 0 --runtime tests.cli.test_verbs.seconds_by_macs --max_drop 0.3"
    with pytest.warns(UserWarning, match="any cut would be within max_drop"):
        command(f"search {PROJECT}always_first --data {PROJECT}Data {options}")  # it gets a quarter right
    assert json.loads(Path("search/search.json").read_text("utf-8"))["metric"] != "val_acc"
