"""What follows the choice of a calibrated cut: the distillation, and the account of what it cost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from prune_kit import Pruner, prune
from prune_kit.calibration import budget, gram
from prune_kit.calibration.reading import Reader
from prune_kit.model.example import Example
from prune_kit.pruner import pruned_copy
from prune_kit.recovery import distillation, repair
from tests.dimensions.test_blocks import residual_net
from tests.helpers import Net, block, conv, randomise_norms, relative_error, same_state, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


def mlp():
    return nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 3))


def smooth(count):
    return F.interpolate(torch.randn(count, 3, 3, 3), 12, mode="bilinear")


@pytest.mark.parametrize("options", [{}, {"granularity": "weight"}, {"granularity": "2:4"}], ids=str)
def test_recovery_lowers_the_error_on_fresh_data_and_keeps_the_masks(options, device):
    model, data, fresh = mlp().to(device), 3 * torch.randn(512, 6), 3 * torch.randn(512, 6, device=device)
    plain, recovered = (prune(model, data[:1], data, sparsity=0.5, recover=steps, **options) for steps in (0, 200))
    assert relative_error(recovered(fresh), model(fresh)) < 0.995 * relative_error(plain(fresh), model(fresh))
    assert torch.equal(plain[2].weight == 0, recovered[2].weight == 0)


@pytest.mark.parametrize("dimensions", ["blocks", "resolution"])
def test_recovery_serves_the_other_dimensions(dimensions, device):
    model, data = residual_net(2, 8).to(device), 30 * smooth(256)  # so that the loss is over bfloat16's noise
    plain, recovered = (
        pruned_copy(model, data[:1], data, keep_macs=0.7, dimensions=dimensions, recover=steps) for steps in (0, 60)
    )
    assert recovered.drift["loss"] < plain.drift["loss"]


def test_a_training_that_goes_wrong_changes_nothing(monkeypatch):
    model, data = mlp(), torch.randn(64, 6)
    monkeypatch.setattr(distillation, "FIRST_RATE", 50.0)
    plain, ruined = (prune(model, data[:1], data, sparsity=0.5, recover=steps) for steps in (0, 10))
    assert same_state(ruined, plain.state_dict())


def test_a_step_that_overflows_is_skipped(device):
    steps = torch.zeros((), device=device)

    def forward(net, x):
        answer = net.layers(x)
        if answer.requires_grad and net.layers[0].weight.requires_grad:
            answer.register_hook(lambda slope: slope / (steps.add_(1) % 5 > 0))
        return answer

    model, data = Net(forward, layers=mlp()).to(device), 3 * torch.randn(512, 6)
    plain, recovered = (pruned_copy(model, data[:1], data, sparsity=0.5, recover=steps) for steps in (0, 150))
    assert recovered.drift["loss"] < 0.99 * plain.drift["loss"]


def test_it_is_on_by_default_seeded_and_leaves_ignored_layers_and_the_callers_random_numbers_alone():
    model, data, results = mlp(), 3 * torch.randn(16, 6), []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(prune(model, data[:1], data, sparsity=0.5, granularity="weight", ignore=["0"]))
        assert torch.equal(torch.get_rng_state(), state)
    plain = prune(model, data[:1], data, sparsity=0.5, granularity="weight", ignore=["0"], recover=0)
    assert same_state(results[0], results[1].state_dict()) and not same_state(results[0], plain.state_dict())
    assert torch.equal(results[0][0].weight, model[0].weight)


@pytest.mark.parametrize("setting", ["no_grad", "inference_mode", "autocast", "tf32", "frozen"])
def test_the_callers_settings_change_nothing(setting, device):
    model, data = randomise_norms(small_cnn(16)).to(device).eval(), smooth(48)
    expected, before = prune(model, data[:1], data, keep_macs=0.5, recover=4), torch.get_float32_matmul_precision()
    contexts = {"autocast": torch.autocast(device.type, torch.bfloat16), "inference_mode": torch.inference_mode()}
    torch.set_float32_matmul_precision("medium" if setting == "tf32" else before)
    try:
        with contexts.get(setting, torch.set_grad_enabled(setting != "no_grad")):
            actual = prune(model.requires_grad_(setting != "frozen"), data[:1], data, keep_macs=0.5, recover=4)
        assert torch.get_float32_matmul_precision() == ("medium" if setting == "tf32" else before)
    finally:
        torch.set_float32_matmul_precision(before)
        torch.set_grad_enabled(True)
    # A GPU's backward adds in no fixed order, and Adam's first steps magnify that.
    tolerance = 1e-2 if device.type == "cuda" else 1e-5
    assert relative_error(actual(x := data.to(device)), expected(x)) < tolerance
    assert all(weight.requires_grad == (setting != "frozen") for weight in actual.parameters())


@pytest.mark.parametrize("ending", [torch.Tensor.detach, lambda scores: scores.argmax(1)])
def test_outputs_with_no_gradient(ending):
    model, data = Net(lambda net, x: ending(net.body(x)), body=mlp()), torch.randn(64, 6)
    small = prune(model, data[:1], data, sparsity=0.5, recover=3)
    assert relative_error(small.body(data), model.body(data)) < 0.3


def test_time_as_the_first_axis_is_not_taken_for_samples():
    lengths = set()

    def forward(net, x):
        lengths.add(len(x))
        return net.body(x.cumsum(0))

    model, data = Net(forward, body=mlp()), [torch.randn(7, 4, 6) for _ in range(8)]
    engine = pruned_copy(model, data[0], data, sparsity=0.5, recover=3)
    assert max(lengths) == 7 and engine.drift["samples"] == 7 and engine.drift["held_out"]


def test_the_drift_is_that_of_the_held_out_samples_and_a_large_one_warns():
    model, data = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(512, 32)
    dense, pruner = copy.deepcopy(model), Pruner(model, data[:1], keep_macs=0.15, recover=0, task="classification")
    assert pruner.summary()["drift"] is None
    with pytest.warns(UserWarning, match=r"64 held-out samples, .*top class.*dimensions='all'"):
        pruner.step(1.0, calibration=data)
    held = data.view(4, 8, 16, 32)[:, 7].flatten(0, 1)
    assert pruner.summary()["drift"]["agreement"] == (model(held).argmax(1) == dense(held).argmax(1)).float().mean()


def test_a_cut_with_no_calibration_says_that_it_needs_training():
    with pytest.warns(UserWarning, match="needs training"):
        prune(mlp(), torch.randn(1, 6), sparsity=0.5)


def test_the_work_is_linear_in_the_depth():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += func is torch.ops.aten.convolution.default
            return func(*args, **(kwargs or {}))

    def calls(depth):
        model = nn.Sequential(conv(3, 8), *(block(8, 8) for _ in range(depth - 2)), conv(8, 2)).eval()
        with Count() as count:
            prune(model, smooth(1), [smooth(8)], keep_macs=0.5, recover=0, round_to=1)
        return count.calls

    assert calls(30) <= 12 * calls(3)


def test_a_layer_that_runs_twice_is_fitted_on_both_runs():
    def forward(net, x):
        return torch.cat([net.out(net.hidden(x).relu()), net.out(net.hidden(3 - x).relu())], 1)

    model, data = Net(forward, hidden=nn.Linear(2, 64), out=nn.Linear(64, 4)), torch.randn(2048, 2)
    small = prune(model, data[:1], data, sparsity=0.5, recover=0)
    assert relative_error(small(data)[:, 4:], model(data)[:, 4:]) < 0.05


@pytest.mark.parametrize("wrap", [lambda rows: DataLoader(TensorDataset(rows), 16), lambda rows: rows.split(4)])
def test_sorted_data_is_sampled_throughout(wrap):
    rows = torch.arange(2000.0)[:, None]
    calls = Reader(wrap(rows), Example.of(rows[:1])).sample(128, 2**30)
    seen = torch.cat([call.args[0] for call in calls])
    assert len(seen) == 128 and (torch.histc(seen, 4, 0, 2000) > 10).all()


def test_batches_that_lack_the_input_are_refused():
    with pytest.raises(ValueError, match=r"keys \['image'\].*\['input'\]"):
        prune(mlp(), None, [{"image": torch.randn(4, 6)}], example_kwargs={"input": torch.randn(1, 6)}, sparsity=0.5)


@pytest.mark.parametrize("strip", [1, 4, 11, 600])
def test_a_gram_matrix_summed_by_strips_is_the_whole_product(strip, monkeypatch, device):
    monkeypatch.setattr(gram, "STRIP", strip)
    patches, targets = torch.randn(2, 11, 30, device=device), torch.randn(2, 3, 30, device=device)
    total = gram.Gram()
    for chunk in zip(patches.split(20, 2), targets.split(20, 2)):
        total.add(*chunk)
    torch.testing.assert_close(total.inputs, torch.einsum("gir,gjr->gij", patches, patches))
    torch.testing.assert_close(total.targets, torch.einsum("gir,gjr->gij", targets, patches))


def test_a_fraction_of_the_positions_serves_nearly_as_well(monkeypatch):
    def cut():
        rows, add = [], gram.Gram.add
        with monkeypatch.context() as patch:
            patch.setattr(gram.Gram, "add", lambda own, patches: rows.append(patches.shape[2]) or add(own, patches))
            patch.setattr(repair, "refit", lambda *_: None)
            small = prune(model, x[:1], [data], keep_macs=0.5, recover=0, scope="layer")
        return sum(rows), relative_error(small(x), model(x))

    model, x, data = randomise_norms(small_cnn(8)).eval(), *F.interpolate(smooth(160), 32).split([32, 128])
    fewer_rows, its_error = cut()
    monkeypatch.setattr(budget, "CPU", budget.CPU._replace(rows_per_input=10**6))
    rows, error = cut()
    assert fewer_rows < rows / 4 and its_error < 1.5 * error
