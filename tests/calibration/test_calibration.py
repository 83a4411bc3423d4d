import copy
import dataclasses
import itertools
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prune_kit
from prune_kit import Pruner
from prune_kit.calibration import layer_calls as taps
from prune_kit.calibration.batches import Batches
from prune_kit.calibration.gram import Gram
from prune_kit.model.example import Example
from prune_kit.model.layers import find_layers
from prune_kit.model.samples import samples_in
from prune_kit.recovery.solver import solve
from tests.helpers import Net, block, conv, randomise_norms, relative_error, same_state, small_cnn

# The refit alone. test_recovery.py has what follows it.
prune = partial(prune_kit.prune, recover=0)
pytestmark = pytest.mark.filterwarnings("ignore:(Pruning changed|The cut had no)")


def batches(count=4, size=32):
    return [torch.randn(size, 3, 8, 8) for _ in range(count)]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 4, bias=False), (3, 7, 5)),
        (nn.Conv1d(4, 6, 3, stride=2, padding=1, bias=False), (3, 4, 9)),
        (nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2, bias=False), (3, 4, 7, 6)),
        (nn.Conv2d(4, 6, 2, padding="same", bias=False), (3, 4, 5, 5)),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=4, bias=False), (4, 5, 5)),
        (
            nn.Conv3d(4, 6, (2, 3, 2), stride=(2, 1, 1), padding=1, dilation=(2, 1, 1), groups=2, bias=False),
            (3, 4, 5, 4, 4),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patches_times_weights_give_the_layers_output(layer, shape, monkeypatch):
    monkeypatch.setattr(taps, "CHUNK_VALUES", 50)
    uses = []
    taps.LayerWatcher(layer, find_layers(layer, ())[0]).run(Example.of(torch.randn(shape)), uses.append)
    patches = torch.cat(list(uses[0].patches()), 2)
    weight = layer.weight.detach().reshape(len(patches), -1, patches.shape[1])
    torch.testing.assert_close(weight @ patches, uses[0].as_rows(uses[0].output))
    rows = torch.randint(uses[0].rows, (9,))
    assert torch.equal(torch.cat(list(uses[0].patches(rows=rows)), 2), patches[:, :, rows])


def test_the_solver_agrees_with_a_direct_solve_of_each_row():
    x = torch.randn(2, 12, 40)
    gram, damping, targets, unknown = x @ x.mT, torch.rand(2, 12), torch.randn(2, 5, 12), torch.rand(2, 5, 12) > 0.4
    unknown[0, 0] = False
    expected = torch.zeros_like(targets)
    for group, row in itertools.product(range(2), range(5)):
        free = unknown[group, row]
        matrix = (gram[group] + damping[group].diag())[free][:, free]
        expected[group, row, free] = torch.linalg.solve(matrix, targets[group, row, free])
    torch.testing.assert_close(solve(gram, damping, targets, unknown), expected, rtol=1e-3, atol=1e-4)


def test_damping_outgrows_the_rounding_of_a_gram_matrix():
    gram = Gram()
    gram.add(torch.ones(1, 8, 1000))
    gram.inputs[0, 0, 1] = gram.inputs[0, 1, 0] = 1001.0  # more than any real data could give
    inputs, damping = gram.damped("layer")
    assert 0 < torch.linalg.eigvalsh((inputs + torch.diag_embed(damping)).double()).min() < 10


def test_a_wide_gram_matrix_is_whole_and_takes_little_over_half_the_room():
    gram, patches = Gram(), torch.randn(2, 3001, 40)
    gram.add(patches[..., :10])
    gram.add(patches[..., 10:])
    torch.testing.assert_close(gram.inputs, patches @ patches.mT, rtol=1e-4, atol=1e-4)
    assert gram.nbytes < 0.6 * gram.inputs.nbytes


def test_the_refit_is_least_squares(device):
    model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 3)).to(device)
    x = torch.randn(4096, 12, device=device)
    small = prune(model, x[:1], x.split(512), sparsity=0.75)
    with torch.no_grad():
        features = torch.cat([small[:2](x), torch.ones_like(x[:, :1])], 1)
        best = features @ torch.linalg.lstsq(features, model(x)).solution
    assert relative_error(small(x), model(x)) == pytest.approx(relative_error(best, model(x)), rel=0.01)


def test_copies_of_channels_go_and_nothing_is_lost(device):
    model = nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 8)).to(device)
    with torch.no_grad():
        # The copies are the largest channels, so L1 would keep both of each and drop the others.
        for tensor in (model[0].weight, model[0].bias):
            tensor[:8] *= 5
            tensor[8:16] = tensor[:8]
    x = torch.randn(8, 3, 8, 8, device=device)
    assert relative_error(prune(model, x, batches(), sparsity=0.25)(x), model(x)) < 0.01
    assert relative_error(prune(model, x, sparsity=0.25)(x), model(x)) > 0.03


@pytest.mark.parametrize("granularity", ["channel", "kernel", "weight", "2:4"])
def test_calibration_lowers_the_error_and_keeps_the_masks(granularity, device):
    model = nn.Sequential(block(3, 32), block(32, 32, groups=32), block(32, 32, groups=2), conv(32, 4))
    model, x = randomise_norms(model).to(device).eval(), torch.randn(16, 3, 8, 8, device=device)
    options = {"sparsity": 0.5, "granularity": granularity, "criterion": "l1", "scope": "layer"}
    plain, refitted = prune(model, x, **options), prune(model, x, batches(), **options)
    chosen = prune(model, x, batches(), sparsity=0.5, granularity=granularity)
    errors = [relative_error(each(x), model(x)) for each in (plain, refitted, chosen)]
    assert errors[1] < 0.7 * errors[0] and errors[2] < 0.7 * errors[0]
    assert torch.equal(plain[2][0].weight == 0, refitted[2][0].weight == 0)


def test_batch_norm_gets_true_statistics_so_training_mode_agrees():
    model, data = randomise_norms(small_cnn(16)).eval(), batches()
    small, x = prune(model, data[0], data, keep_macs=0.5), torch.cat(data)
    entering = small[1][0](small[0](x))
    torch.testing.assert_close(small[1][1].running_mean, entering.mean((0, 2, 3)), rtol=1e-3, atol=1e-4)
    assert relative_error(small(x), small.train()(x)) < 0.01


@pytest.mark.parametrize("granularity", ["channel", "weight"])
@pytest.mark.parametrize("data", [[torch.ones(1, 3, 8, 8)], [torch.zeros(4, 3, 8, 8)], [1e6 * torch.ones(2, 3, 8, 8)]])
def test_scant_data_and_dead_channels_give_finite_weights(data, granularity):
    model = small_cnn(16).eval()
    nn.init.constant_(model[1][1].bias[:20], -1e9)
    small = prune(model, data[0], data, sparsity=0.5, granularity=granularity)
    assert all(tensor.isfinite().all() for tensor in small.state_dict().values())


def test_batches_as_users_have_them():
    model, x = small_cnn(16).eval(), torch.randn(128, 3, 8, 8)
    expected = prune(model, x[:1], x.split(64), keep_macs=0.5).state_dict()
    labels = torch.zeros(128, dtype=torch.long)
    for data in (
        x,
        DataLoader(TensorDataset(x, labels), 64),
        (part for part in x.split(64)),
        [{"label": labels[:64], "image": part} for part in x.split(64)],
    ):
        assert same_state(prune(model, x[:1], data, keep_macs=0.5), expected)


def test_an_endless_stream_is_cut_off():
    stream = (torch.randn(1024, 4) for _ in itertools.count())
    small = prune(nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2)), torch.randn(1, 4), stream, sparsity=0.5)
    assert small[0].out_features == 8


def test_rows_chosen_by_the_data_are_not_paired_across_models():
    def forward(net, x):
        hidden = net.second(net.first(x).tanh())
        return net.out(net.head(hidden[net.rank(hidden)[:, 0].argsort()]))

    layers = {"first": nn.Linear(8, 32), "second": nn.Linear(32, 4), "head": nn.Linear(4, 32), "out": nn.Linear(32, 2)}
    model, x = Net(forward, rank=nn.Linear(4, 1), **layers), torch.randn(2048, 8)
    small = prune(model, x[:4], x.split(512), sparsity=0.75, scope="layer", ignore=["second"])
    hidden = model.second(model.first(x).tanh())
    assert relative_error(small.out(small.head(hidden)), model.out(model.head(hidden))) < 0.02


@pytest.mark.parametrize("criterion", ["l1", "second_order"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no samples"),
        (7, "iterable of batches"),
        (["photo.png"], "holds no tensor"),
        ([torch.full((2, 3, 8, 8), torch.nan)], "NaN"),
        ([torch.ones(2, 3, 8, 8), torch.ones(2, 5, 8, 8)], "does not run on a calibration batch"),
        ([torch.full((2, 3, 8, 8), 1e30)], "NaN or infinite values on the calibration data"),
    ],
)
def test_bad_data_prunes_nothing(data, message, criterion):
    model = small_cnn(16)
    state = copy.deepcopy(model.state_dict())
    pruner = Pruner(model, torch.randn(1, 3, 8, 8), keep_macs=0.5, criterion=criterion)
    with pytest.raises((ValueError, TypeError), match=message):
        pruner.step(1.0, calibration=data)
    assert same_state(model, state) and pruner.summary()["sparsity"] == pruner.progress == 0


@pytest.mark.gpu
def test_memory_stays_within_its_limit_however_many_the_samples(monkeypatch):
    monkeypatch.setattr("prune_kit.calibration.budget.memory_limit", lambda _: 2**21)
    model, peaks = small_cnn(32).cuda(), []
    for count in (16, 16, 64):
        torch.cuda.reset_peak_memory_stats()
        prune(model, torch.randn(1, 3, 8, 8), batches(count, 64), keep_macs=0.5, recover=0)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= 1.05 * peaks[1]


def test_a_loader_is_read_once_and_may_reuse_its_buffer():
    class Loader:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return (buffer.copy_(batch) for batch in data)

    model, data, buffer, loader = small_cnn(16), torch.randn(3, 4, 3, 8, 8), torch.empty(4, 3, 8, 8), Loader()
    got, wanted = (prune(model, data[0], source, keep_macs=0.6) for source in (loader, list(data)))
    torch.testing.assert_close(got.state_dict(), wanted.state_dict())
    assert loader.passes == 1


def test_units_that_know_a_class_stay_though_the_data_lacks_it(device):
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)).to(device)
    with torch.no_grad():
        # A detector for each class, which is quiet without it, and 8 busy units that add a little noise.
        model[0].weight.copy_(torch.cat([torch.eye(16), torch.randn(8, 16) / 4]))
        model[0].bias.copy_(torch.tensor([-2.0] * 16 + [0.0] * 8))
        model[2].weight.copy_(torch.cat([torch.eye(16), torch.randn(16, 8) / 30], 1))
        model[2].bias.zero_()
    labels = torch.arange(2048, device=device) % 16
    x = 5 * torch.eye(16, device=device)[labels] + torch.randn(2048, 16, device=device) / 2
    small = prune(model, x[:1], x[labels < 8].split(128), sparsity=1 / 3)
    assert (small(x).argmax(1) == labels).float().mean() > 0.99


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    lock: object = dataclasses.field(default_factory=threading.Lock)


class WritesToItsInput(nn.Sequential):
    def forward(self, sample):
        sample.x = super().forward(sample.x)
        return sample.x


def test_an_object_as_input_is_copied_and_converted_as_a_tensor_is(device):
    plain = nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 4)).to(device, torch.float64)
    data = batches()
    expected = prune(plain, data[0], [(x,) for x in data], sparsity=0.5)
    small = prune(WritesToItsInput(*plain), example := Sample(data[0]), list(map(Sample, data)), sparsity=0.5)
    assert example.x is data[0]
    x = data[0].to(device, torch.float64)
    assert relative_error(small(Sample(x)), expected(x)) < 0.5 * relative_error(expected(x), plain(x))


def test_a_few_held_out_samples_come_from_throughout_sorted_data():
    data = torch.arange(1024.0)[:, None]
    split = Batches([data], Example((data[:1],)), nn.Linear(1, 2))
    probes = split.some(split.held_out, 32)
    assert len((probes[0].args[0] // 128).unique()) >= 7


def test_a_leading_scalar_is_no_batch():
    assert samples_in(Example((torch.tensor(0.5), torch.zeros(6, 3)))) == 6


@pytest.mark.parametrize(("kept", "narrowest"), [(48, 24), (8, 6)])
def test_a_layer_that_seems_idle_keeps_half_of_an_even_width_and_more_in_a_deep_cut(kept, narrowest):
    def forward(net, x):
        return net.busy(x) + 1e-3 * net.idle(x)

    branches = {name: nn.Sequential(nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 128)) for name in ("busy", "idle")}
    x = torch.randn(1024, 128)
    small = prune(Net(forward, **branches), x[:1], [x], sparsity=1 - kept / 96, round_to=1)
    assert (small.idle[0].out_features, small.busy[0].out_features) == (narrowest, 2 * kept - narrowest)
