"""The work and the memory that a cut takes."""

from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from prune_kit import Pruner, prune
from prune_kit.calibration import budget, moments
from prune_kit.calibration.batches import Batches
from prune_kit.calibration.judge import Judge
from prune_kit.calibration.stream import TrainingData
from prune_kit.model.example import Example
from prune_kit.model.layers import find_layers
from prune_kit.pruner import pruned_copy
from prune_kit.recovery import repair
from prune_kit.recovery.teacher import Teacher
from tests.dimensions.test_blocks import residual_net
from tests.helpers import relative_error, same_state
from tests.tasks.models import mlp, pictures

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


def samples_run(work, kind):
    seen = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, _: seen.append(len(args[0]) * isinstance(module, kind))
    ):
        work()
    return sum(seen)


def test_more_effort_does_more_work(monkeypatch):
    monkeypatch.setattr(budget, "MOST_STEPS", 30)
    model, data = mlp(3), torch.randn(9000, 8)
    quick, normal, thorough = (
        samples_run(lambda effort=effort: prune(model, data[:1], data, sparsity=0.5, effort=effort), nn.Tanh)
        for effort in budget.EFFORTS
    )
    assert 1.5 * quick < normal < thorough / 1.5
    with pytest.raises(ValueError, match="effort must be one of 'quick', 'normal', 'thorough'"):
        Pruner(model, data[:1], sparsity=0.5, effort="fast")


def test_work_with_blocks_is_linear_in_the_depth():
    def work(depth):
        model, data, options = residual_net(depth, 8), pictures(32, 8), {"dimensions": "blocks", "recover": 0}
        return samples_run(lambda: prune(model, data[:2], [data], keep_macs=0.7, **options), nn.Conv2d)

    assert work(24) < 1.5 * 8 * work(3)


@pytest.mark.parametrize(
    "wrap", [lambda rows: DataLoader(rows, 20), lambda rows: rows.split(20), lambda rows: iter(rows.split(20))]
)
def test_the_stream_has_every_sample_that_is_not_held_out(wrap, monkeypatch):
    monkeypatch.setattr(budget, "memory_limit", lambda _: 4 * 800)
    rows = torch.arange(1000.0)[:, None]
    batches = Batches(wrap(rows), Example((rows[:1],)), nn.Linear(1, 2).requires_grad_(False))
    held = torch.cat([call.args[0] for call in batches.held_out])
    drawn = torch.cat([call.args[0] for _, call in islice(TrainingData(batches).stream(), 200)])
    assert batches.samples + len(held) == 200
    assert torch.equal(torch.cat([drawn.unique(), held[:, 0]]).sort().values, rows[:, 0])


def test_outputs_past_the_limit_are_computed_again_with_the_same_result(monkeypatch):
    def judged():
        judge = Judge(Batches(data, Example((data[:1],)), model))
        return judge.loss(other), samples_run(lambda: judge.loss(other), nn.Tanh)

    model, other, data = mlp(1000).requires_grad_(False), mlp(1000), torch.randn(512, 8)
    loss, runs = judged()
    monkeypatch.setattr(budget, "memory_limit", lambda _: 2**17)
    its_loss, more_runs = judged()
    assert its_loss == pytest.approx(loss) and more_runs > 1.9 * runs


def test_a_wide_layer_with_few_rows_gets_no_gram_matrix(monkeypatch):
    monkeypatch.setattr(budget, "CPU", budget.CPU._replace(widest=16))
    model = mlp(3).requires_grad_(False)
    for samples, wanted in ((32, ["0"]), (128, ["0", "2"])):
        batches = Batches(torch.randn(samples, 8), Example((torch.ones(1, 8),)), model)
        assert [layer.name for layer, _ in moments.input_grams(batches, find_layers(model, ())[0])] == wanted


@pytest.mark.parametrize("dimensions", [["channels"], ["blocks", "channels"]])
def test_the_gram_matrices_are_gathered_once_and_make_room_for_the_last_refit(monkeypatch, dimensions):
    gathered, held, gather, refit = [], [], moments._gathered, repair.refit
    monkeypatch.setattr(moments, "_gathered", lambda *args: gathered.extend(args[1]) or gather(*args))
    monkeypatch.setattr(repair, "refit", lambda *args: held.append(len(args[0].grams)) or refit(*args))
    data = pictures(32)
    prune(residual_net(2, 16), data[:1], data, keep_macs=0.9, dimensions=dimensions, recover=0, effort="quick")
    assert len(gathered) == len(set(gathered)) > 0 and held[-1] == 0


def test_out_of_memory_it_begins_again_on_smaller_batches():
    def no_room(_, args):
        if len(args[0]) > 10:
            raise torch.OutOfMemoryError("no room")

    model, data = mlp(3), torch.randn(256, 8)
    roomy = prune(model, data[:1], data, sparsity=0.5, recover=4)
    model.register_forward_pre_hook(no_room)
    cramped = prune(model, data[:1], data, sparsity=0.5, recover=4)
    assert relative_error(cramped(data[:10]), model(data[:10])) < 1.5 * relative_error(
        roomy(data[:10]), model(data[:10])
    )


def test_ctrl_c_ends_prunes_recovery_at_its_best_state_but_undoes_a_step(monkeypatch):
    def interrupted(*args, loss=Teacher.loss):
        if len(steps := calls.setdefault(args[0], [])) == 110:
            raise KeyboardInterrupt
        steps.append(None)
        return loss(*args)

    model, data, calls = mlp(3), 3 * torch.randn(512, 8), {}
    plain = pruned_copy(model, data[:1], data, sparsity=0.7, recover=0)
    monkeypatch.setattr(Teacher, "loss", interrupted)
    with pytest.warns(UserWarning, match="recovery was interrupted"):
        small = prune(model, data[:1], data, sparsity=0.7)
    assert relative_error(small(data), model(data)) < 0.98 * relative_error(plain.model(data), model(data))
    state = {name: values.clone() for name, values in model.state_dict().items()}
    with pytest.raises(KeyboardInterrupt):
        Pruner(model, data[:1], sparsity=0.7).step(1.0, calibration=data)
    assert same_state(model, state)


def test_recovery_trains_the_shrunk_model_and_runs_the_teacher_once_on_unchanged_inputs():
    model, data, widths = mlp(3), torch.randn(64, 8), []

    def note(module, args, output):
        if isinstance(module, nn.Tanh):
            widths.append((output.shape[1], output.requires_grad))

    counts = []
    for steps in (10, 50):
        widths.clear()
        with nn.modules.module.register_module_forward_hook(note):
            prune(model, data[:1], data, sparsity=0.5, recover=steps)
        counts.append(widths.count((48, False)))
        assert widths.count((24, True)) == steps
    assert counts[0] == counts[1]


def test_the_classes_that_the_data_lacks_are_counted():
    data, identity = torch.eye(8)[torch.arange(64) % 2], nn.Linear(8, 8, bias=False).requires_grad_(False)
    identity.weight.copy_(torch.eye(8))
    for task, unseen in (("classification", 0.75), ("regression", 0)):
        assert Batches(data, Example((data[:1],)), identity, task).unseen_classes == unseen
