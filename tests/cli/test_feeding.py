"""Every command gives the model what `fit` would."""

from pathlib import Path

import pytest
import torch

import prune_kit
from prune_kit.cli import verbs
from prune_kit.cli.loaded import LoadedModel
from tests.cli import project
from tests.cli.helpers import macs, row

PROJECT = "tests.cli.project."


def loaded(model, data, **arguments):
    return LoadedModel(PROJECT + model, {"class_path": PROJECT + data}, init_args=arguments)


def assert_same_samples(found, wanted):
    torch.testing.assert_close(*(one[one.flatten(1).sum(1).argsort()] for one in (found, wanted)))


@pytest.mark.parametrize(
    ("model", "door"), [*(("ByKey", door) for door in ("call", "forward", "net")), ("NoForward", "net")]
)
def test_the_network_gets_the_key_that_training_step_takes_after_the_hooks(model, door):
    model = loaded(model, "Scans", door=door)
    calls = list(model.feed.calls())
    assert_same_samples(torch.cat([call.args[0] for call in calls]), project.samples()[0])
    torch.testing.assert_close(calls[0].run(model.network), model.network.net(calls[0].args[0]))


def test_what_both_the_step_and_the_forward_do_is_done_once():
    assert_same_samples(
        torch.cat([batch[0] for batch in loaded("ScalesInside", "Data").feed.calls()]), project.samples()[0]
    )


def test_a_module_with_no_forward_is_pruned_through_its_step(command):
    said = command(
        f"prune {PROJECT}NoForward --init_args '{{door: net}}' --data {PROJECT}Scans --keep_macs 0.5 --recover 0"
    )
    small = prune_kit.load(project.NoForward(), "pruned.pt")
    assert macs(small.net, 1, 4, 6, 6) <= macs(project.network(), 1, 4, 6, 6) / 2 and "held-out samples" in said


def test_a_few_batches_of_sorted_data_have_every_class():
    ((_, labels),) = loaded("network", "Sorted").feed.calls(1)
    assert set(labels.tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize(("flag", "count"), [("", 64), ("--calibration_batches 2", 32)])
@pytest.mark.parametrize("verb", ["prune --keep_macs 0.5", "search", "export --int8"])
def test_the_library_gets_all_the_data_as_a_stream(command, monkeypatch, verb, flag, count):
    def stop(model, example, batches, **options):
        batches = options.get("calibration", batches)
        raise ValueError(f"{hasattr(batches, '__next__')} {sum(len(call.args[0]) for call in batches)}")

    for owner, name in ((verbs, "pruned_copy"), (prune_kit, "search"), (prune_kit, "export")):
        monkeypatch.setattr(owner, name, stop)
    assert f"True {count}" in command(f"{verb} {PROJECT}Module --data {PROJECT}Data {flag}", fails=True)


def test_a_config_brings_its_precision_and_its_options_and_flags_replace_them(command):
    sections = f"model: {PROJECT}ByKey\ndata: {PROJECT}Scans\ntrainer: {{precision: bf16-mixed}}\n"
    options = f"keep_params: 0.3, recover: 0, effort: quick, task: {{output: {PROJECT}distance}}, start_epoch: 1"
    Path("run.yaml").write_text(f"{sections}pruning: {{{options}}}")
    said = command("prune run.yaml")
    assert row(said, "val_bytes")[0] == "2.0000" and "your loss is" in said
    assert 0.2 < float(row(said, "Parameters")[-1][:-1]) <= 0.3
    said = command("prune run.yaml --keep_macs 0.8 --dtype float32 --task classification")
    assert row(said, "val_bytes")[0] == "4.0000" and "top class" in said
    assert 0.6 < float(row(said, "MACs")[-1][:-1]) <= 0.8
    assert "effort must be" in command("prune run.yaml --effort some", fails=True)
    assert "task must be" in command("fit --config run.yaml --pruning.task some", fails=True)


def test_an_interrupted_recovery_is_kept_beside_earlier_results(command, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("prune_kit.recovery.distillation.Distillation.run", interrupt)
    earlier = [Path("small.pt"), Path("small-interrupted.pt")]
    for path in earlier:
        path.write_text("earlier")
    with pytest.raises(SystemExit, match="130"):
        command(f"prune {PROJECT}Module --data {PROJECT}Data --keep_macs 0.5 --output small.pt")
    assert "interrupted. Wrote small-interrupted-2.pt" in capsys.readouterr().out
    assert [path.read_text() for path in earlier] == ["earlier"] * 2
    small = prune_kit.load(project.Module(), "small-interrupted-2.pt")
    assert macs(small, 1, 4, 6, 6) <= macs(project.Module(), 1, 4, 6, 6) / 2


def test_what_only_training_runs_still_trains_and_a_teacher_stays_whole(command):
    command(f"prune {PROJECT}Distilled --data {PROJECT}Data --keep_macs 0.3 --recover 0")
    small = prune_kit.load(project.Distilled(), "pruned.pt")
    assert small.training_step(project.samples()).isfinite() and small.net[0].out_channels < 32
    assert macs(small.teacher, 1, 4, 6, 6) == macs(project.network(), 1, 4, 6, 6)


def test_a_command_that_needs_no_data_works_without_it(command):
    model = f"{PROJECT}Module --data {PROJECT}Missing --input_shape [1,4,6,6]"
    assert "Group" in command(f"inspect {model}")
    assert "Wrote" in command(f"prune {model} --keep_macs 0.5 --calibration_batches 0 --val_batches 0")
    assert "another machine" in command(f"prune {model} --keep_macs 0.5 --val_batches 0", fails=True)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("prunning: {task: regression}", "section 'pruning'"),
        ("task: regression", "section 'pruning'"),
        ("pruning: {tasks: regression}", "Nearest: 'task'"),
    ],
)
def test_an_option_in_the_wrong_place_is_not_passed_over(command, typed, cause):
    Path("run.yaml").write_text(f"model: {PROJECT}ModuleWithData\n{typed}")
    assert cause in command("prune run.yaml --keep_macs 0.5", fails=True)


def test_a_part_of_a_plain_network_gets_what_the_layers_before_it_give():
    model = LoadedModel(PROJECT + "denoiser", {"class_path": PROJECT + "Pictures"}, module="2")
    found = torch.cat([call.args[0] for call in model.feed.calls()])
    assert_same_samples(found, model.whole[:2](project.samples()[0]))
