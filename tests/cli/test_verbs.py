import json
import sys
import warnings
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image

import prune_kit
from tests.cli import project
from tests.cli.helpers import macs, row

NETWORK = "tests.cli.project.network --input_shape [1,4,6,6]"
MODULE = "tests.cli.project.Module --data tests.cli.project.Data"


def test_inspect_shows_groups_protection_and_a_minimum_that_is_reachable(command):
    text = command(f"inspect {NETWORK}")
    assert row(text, "0 ")[:2] == ["1", "32"]
    assert {"output", "Remedy:"} <= set(row(text, "7 "))
    target, value = row(text, "MACs")[-1].split("=")
    command(f"prune {NETWORK} --{target} {value}")
    assert "out of reach" in command(f"prune {NETWORK} --{target} {float(value) - 0.0001}", fails=True)


@pytest.mark.parametrize("ignore", ["0", "[0*]", "torch.nn.BatchNorm2d"])
def test_inspect_gives_json_and_takes_ignore(command, ignore):
    summary = json.loads(command(f"inspect {NETWORK} --ignore {ignore} --json"))
    assert summary["macs"]["dense"] == macs(project.network(), 1, 4, 6, 6)
    assert [group["name"] for group in summary["groups"]] == ["3"]


def test_a_pruned_torchvision_model_loads_and_needs_no_flags_afterwards(command):
    table = command("prune squeezenet1_1 --init_args '{num_classes: 7}' --keep_macs 0.5 --input_shape [1,3,64,64]")
    dense = macs(torchvision.models.squeezenet1_1(num_classes=7), 1, 3, 64, 64)
    small = macs(prune_kit.load(torchvision.models.squeezenet1_1(num_classes=7), "pruned.pt"), 1, 3, 64, 64)
    assert 0.45 < small / dense <= 0.5
    assert row(table, "MACs")[-1] == f"{small / dense:.2f}×"
    assert "Load trained ones with --weights" in table
    assert json.loads(command("inspect pruned.pt --input_shape [1,3,64,64] --json"))["macs"]["dense"] == small


def test_prune_refits_on_the_training_loader_and_scores_both_models(command):
    dense = project.Module().eval()
    torch.save(dense.state_dict(), "dense.pth")
    images, labels = project.samples()
    distances = []
    for batches in (0, 4):
        table = command(f"prune {MODULE} --weights dense.pth --keep_macs 0.4 --calibration_batches {batches}")
        small = prune_kit.load(project.Module(), "pruned.pt").eval()
        losses = [F.cross_entropy(model(images), labels).item() for model in (dense, small)]
        assert [float(cell) for cell in row(table, "val_loss")[:2]] == pytest.approx(losses, abs=1e-4)
        distances.append(F.mse_loss(small(images), dense(images)))
    assert distances[1] < distances[0] / 2


def test_pruning_a_submodule_saves_the_whole_model(command):
    dense = project.Wrapper()
    prune_kit.save(dense, "dense.pt")
    command("prune tests.cli.project.Wrapper --weights dense.pt --module net --keep_macs 0.5 --input_shape [1,4,6,6]")
    small = prune_kit.load(project.Wrapper(), "pruned.pt")
    assert macs(small.net, 1, 4, 6, 6) <= macs(dense.net, 1, 4, 6, 6) / 2
    assert torch.equal(small.head.weight, dense.head.weight)


def test_prune_takes_a_timing_function_for_speedup(command):
    command(f"prune {NETWORK} --speedup 2 --round_to 1 --runtime tests.cli.test_verbs.seconds_by_macs")
    small = prune_kit.load(project.network(), "pruned.pt")
    assert 0.97 * 2 <= seconds_by_macs(project.network()) / seconds_by_macs(small) <= 1.1 * 2


def seconds_by_macs(model, *_, **__) -> float:
    return macs(model, 1, 4, 6, 6) * 1e-9


def test_sensitivity_finds_the_group_that_does_not_matter(command):
    model = project.network().eval()
    with torch.no_grad():
        model[3].weight[16:] = model[3].bias[16:] = model[7].weight[:, 16:] = 0
        model[7].weight *= 50
    module = project.Module()
    module.net = model
    prune_kit.save(module, "dense.pt")
    result = json.loads(command(f"sensitivity {MODULE} --weights dense.pt --module net --fractions [0.5,0.9] --json"))
    images, labels = project.samples()
    assert result["baseline"] == pytest.approx(F.cross_entropy(model(images), labels).item())
    unchanged = {g["name"]: [v == pytest.approx(result["baseline"]) for v in g["values"]] for g in result["groups"]}
    assert unchanged == {"0": [False, False], "3": [True, False]}
    assert Image.open("sensitivity.png").format == "PNG"


def test_sensitivity_scores_a_plain_network_by_accuracy(command):
    text = command("sensitivity tests.cli.project.network --data tests.cli.project.Data --plot null")
    assert len(row(text, "3 ")) == 3
    assert "val_acc with nothing removed" in text


def test_exported_files_are_the_small_model_at_any_batch_size(command):
    command(f"prune {NETWORK} --keep_params 0.3")
    small = prune_kit.load(project.network(), "pruned.pt").eval()
    images = torch.randn(5, 4, 6, 6)
    command(f"export {NETWORK} --weights pruned.pt --output out/small.onnx")
    command(f"export {NETWORK} --weights pruned.pt --output out/small.pt2")

    assert sorted(path.name for path in Path("out").iterdir()) == ["small.onnx", "small.pt2"]
    shapes = {tuple(tensor.dims) for tensor in onnx.load("out/small.onnx").graph.initializer if len(tensor.dims) == 4}
    assert shapes == {small[0].weight.shape, small[3].weight.shape}
    session = onnxruntime.InferenceSession("out/small.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), small(images))
    torch.testing.assert_close(torch.export.load("out/small.pt2").module()(images), small(images))


def test_export_takes_keyword_inputs_and_nested_outputs(command):
    command("export tests.cli.project.TwoInputs")
    assert [value.name for value in onnx.load("model.onnx").graph.input] == ["images", "offset"]


def test_an_export_that_disagrees_leaves_the_old_file(command, monkeypatch):
    Path("model.pt2").write_text("old")
    other = torch.export.export(project.network(8).eval(), (torch.randn(1, 4, 6, 6),))
    monkeypatch.setattr(torch.export, "load", lambda _: other)
    assert "differs" in command(f"export {NETWORK} --output model.pt2 --dynamic_batch false", fails=True)
    assert Path("model.pt2").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect resnet-50", "Did you mean resnet50"),
        ("inspect no_such.Model", "No module named 'no_such'"),
        ("inspect missing.ckpt", "missing.ckpt"),
        ("inspect tests.cli.project.network", "--input_shape"),
        (f"inspect {NETWORK} --device gpu", "'gpu' can't be used"),
        (f"inspect {MODULE} --module nett", "Nearest: 'net'"),
        (f"prune {NETWORK}", "exactly one target"),
        (f"prune {NETWORK} --keep_macs 50", "write 0.5"),
        (f"prune {NETWORK} --keep_mac 0.5", "Did you mean keep_macs"),
        (f"prune {NETWORK} --keep_macs 0.5 --output small.onnx", "must end in .pt"),
        (f"prune {MODULE} --keep_macs 0.5 --val_batches -1", "val_batches must be"),
        (f"search {MODULE} --val_batches -1", "val_batches must be"),
        (f"sensitivity {NETWORK}", "needs --data"),
        (f"sensitivity {MODULE} --metric loss", "Nearest: 'val_loss'"),
        (f"export {NETWORK} --output model.engine", ".onnx or .pt2"),
        (
            "export tests.cli.project.Branching --init_args '{in_features: 2, out_features: 2}' --input_shape [1,2]",
            "can't trace",
        ),
        ("report .", "no .ckpt file"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(command, line, cause):
    assert cause in command(line, fails=True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("jsonargparse", "inspect resnet18", "cli"),
        ("sklearn", "fit", "demo"),
        ("onnxruntime", f"export {NETWORK}", "onnx"),
        ("matplotlib", "report run.ckpt", "plot"),
    ],
)
def test_a_missing_extra_names_its_install_command(command, monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "prune-kit[{extra}]"' in command(line, fails=True)


def test_a_checkpoint_cannot_import_code(command):
    Path("marker_module.py").write_text("open('imported', 'w').close()")
    recorded = {"_class_path": "marker_module.Model", "_instantiator": "marker_module.build"}
    contents = {"state_dict": project.Module().state_dict(), "pytorch-lightning_version": "2.6.0"}
    torch.save(contents | {"hyper_parameters": recorded, "datamodule_hyper_parameters": recorded}, "run.ckpt")
    assert "never allowed to import code" in command("inspect run.ckpt", fails=True)
    assert "never allowed to import code" in command("validate --ckpt_path run.ckpt", fails=True)
    assert "val_loss" in command(f"validate --model {MODULE} --ckpt_path run.ckpt")
    assert not Path("imported").exists()


def test_export_quantises_on_the_data(command):
    assert "Give --data" in command(f"export {NETWORK} --int8", fails=True)
    assert "Drift" in command(f"export {MODULE} --int8")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("model.onnx").graph.node}


def test_search_writes_the_chosen_model_its_figures_and_its_page(command):
    options = "--speedups [2] --round_to 1 --recover 0 --runtime tests.cli.test_verbs.seconds_by_macs"
    printed = command(f"search {MODULE} {options} --val_batches 0 --output found")
    found = json.loads(Path("found/search.json").read_text("utf-8"))
    small = prune_kit.load(project.Module(), "found/pruned.pt")
    speedup = seconds_by_macs(project.network()) / seconds_by_macs(small)
    assert found["points"][found["chosen"]]["speedup"] == pytest.approx(speedup) and speedup >= 2
    assert found["verdict"] in printed and f"{speedup:.2f}×" in Path("found/search.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore")
def test_search_under_onnx_runtime_writes_the_file_that_it_timed(command):
    command(f"search {MODULE} --speedups [1000] --dimensions channels --runtime '{{name: onnxruntime, int8: true}}'")
    found = json.loads(Path("search/search.json").read_text("utf-8"))
    assert [point["kind"] for point in found["points"]] == ["dense", "int8 alone"]
    assert found["points"][found["chosen"]]["file_bytes"] == Path("search/model.onnx").stat().st_size


@pytest.mark.parametrize("line", ["search {} --output notes/found", "prune {} --keep_macs 0.5 --output notes/a/b.pt"])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(command, line):
    Path("notes").touch()
    assert "notes is a file" in command(line.format(MODULE), fails=True)


def test_a_missing_backend_gets_a_short_message(command):
    assert len(command(f"inspect {NETWORK} --device xla", fails=True)) < 300


def interrupted_network():
    raise KeyboardInterrupt


def test_ctrl_c_ends_a_command_with_no_traceback(command):
    with pytest.raises((SystemExit, KeyboardInterrupt), match="130"):
        command("inspect tests.cli.test_verbs.interrupted_network")


@pytest.mark.parametrize(
    ("flags", "falls"),
    [
        ("", True),
        ("--metric val_top1", False),
        ("--metric gap", True),
        ("--metric val_score --higher_is_better false", True),
        ("--metric val_mse --higher_is_better true", False),
    ],
)
def test_search_knows_which_way_its_metric_is_better(command, flags, falls):
    options = "--speedups [2] --round_to 1 --recover 0 --runtime tests.cli.test_verbs.seconds_by_macs --max_drop 0.1"
    with warnings.catch_warnings(action="ignore"):  # that no faster model was found
        command(f"search tests.cli.project.LogsWidth --data tests.cli.project.Data {options} {flags}")
    found = json.loads(Path("search/search.json").read_text("utf-8"))
    assert found["chosen"] == int(falls) and found["metric"].startswith("-") == falls


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data tests.cli.project.Data --metric val_score", "--higher_is_better"),
        ("--data tests.cli.project.Data --metric val_scor", "Nearest: 'val_score'"),
        ("--data tests.cli.project.Data --metric val_mse --val_batches 0", "--val_batches 0"),
        ("--data tests.cli.project.NoValidation --metric val_mse", "no validation data with labels"),
        ("--data tests.cli.project.NoValidation --higher_is_better false", "no validation data with labels"),
    ],
)
def test_search_refuses_a_metric_that_it_cannot_use_before_the_work(command, monkeypatch, flags, cause):
    monkeypatch.setattr(prune_kit, "search", lambda *_, **__: pytest.fail("The search began."))
    assert cause in command(f"search tests.cli.project.LogsWidth {flags}", fails=True)
    assert not list(Path().iterdir())


def test_prune_says_that_it_has_no_labels_for_a_metric(command):
    with pytest.warns(UserWarning, match="val_acc is not shown.*no validation data with labels"):
        command(f"prune {NETWORK} --keep_macs 0.5 --metric val_acc")


def test_export_frees_sizes_and_names_outputs(command):
    command("export tests.cli.project.denoiser --input_shape [1,4,6,6] --dynamic true --outputs [clean]")
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.run(["clean"], {"input": torch.randn(2, 4, 9, 7).numpy()})[0].shape == (2, 4, 9, 7)


@pytest.mark.parametrize(
    ("section", "flags", "settings"),
    [
        ("", "--runtime onnxruntime --runtime.threads 2", {"threads": 2}),
        ("", "--runtime.batch_size 4 --runtime=onnxruntime", {"batch_size": 4}),
        ("", "--int8", {"int8": True}),
        ("runtime: {name: onnxruntime, threads: 2}", "--runtime.batch_size 4", {"threads": 2, "batch_size": 4}),
        ("runtime: {name: onnxruntime, threads: 2}", "--int8", {"threads": 2, "int8": True}),
    ],
)
def test_a_runtime_takes_its_settings_from_flags_and_from_the_config(command, monkeypatch, section, flags, settings):
    def stop(*_, runtime, **__):
        raise ValueError(repr(runtime))

    monkeypatch.setattr(prune_kit, "search", stop)
    Path("run.yaml").write_text(f"model: tests.cli.project.ModuleWithData\npruning: {{{section}}}")
    assert repr(prune_kit.Runtime("onnxruntime", **settings)) in command(f"search run.yaml {flags}", fails=True)


@pytest.mark.parametrize(
    "line", [f"prune {NETWORK} --speedup 2 --", f"fit --model {MODULE} --pruning.speedup 2 --pruning."]
)
def test_a_runtimes_settings_are_checked(command, line):
    assert "no setting 'thread'" in command(f"{line}runtime '{{name: eager, thread: 2}}'", fails=True)
    assert "need its name" in command(f"{line}runtime.threads 2", fails=True)
