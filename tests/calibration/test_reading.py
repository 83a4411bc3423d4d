import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prune_kit import Pruner, prune
from prune_kit.calibration.batches import Batches
from prune_kit.calibration.reading import Reader
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from tests.helpers import Net, same_state
from tests.tasks.models import features, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


def read(source, most=128):
    reader = Reader(source, Example.of(torch.ones(1, 2)))
    return torch.cat([call.args[0] for call in reader.sample(most, 2**30)]), reader


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + random.random() + np.random.rand()


def test_reading_is_seeded_and_leaves_every_generator_alone():
    generator = torch.Generator()
    loader = DataLoader(Jittered(torch.randn(16, 2)), 4, shuffle=True, generator=generator)

    def states():
        return random.getstate(), np.random.get_state()[2], generator.get_state().tolist()

    before, first = states(), read(loader)[0]
    assert states() == before
    random.seed(5)
    assert torch.equal(read(loader)[0], first)


def test_an_epoch_with_persistent_workers_goes_on_where_it_was():
    loader = DataLoader(torch.arange(8.0).view(4, 2), 1, num_workers=1, persistent_workers=True)
    next(epoch := iter(loader))
    assert len(read(loader)[0]) == 4 and len(list(epoch)) == 3


def test_a_loader_that_changes_its_batches_is_read_through_that_change():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert (read(Doubling(torch.ones(64, 2), 4), most=8)[0] == 2).all()


def test_data_that_just_fills_the_sample_has_none_left():
    assert read(torch.ones(128, 2))[1].samples_left == 0


def test_one_huge_batch_is_sampled_throughout_and_the_rest_streamed():
    rows = torch.arange(6400.0)[:, None].expand(-1, 8)
    batches = Batches([(rows, rows[:, 0])], Example.of(rows[:2]), scratch_copy(mlp(3)), effort="quick")
    kept, rest = (
        torch.cat([call.args[0][:, 0] for call in calls])
        for calls in (batches.fitted + batches.held_out, batches.reader.rest())
    )
    assert len(kept) == 1600 and kept.max() > 5000
    assert torch.equal(torch.cat([kept, rest]).sort().values, rows[:, 0])


def test_a_nan_that_only_the_recovery_meets_is_an_error_and_nothing_is_pruned():
    model, rows = mlp(3), torch.randn(1700, 8)
    pruner, state = (
        Pruner(model, rows[:2], sparsity=0.5, effort="quick", recover=150),
        copy.deepcopy(model.state_dict()),
    )
    with pytest.raises(ValueError, match="NaN"):
        pruner.step(1.0, calibration=iter([rows, rows * torch.nan]))
    assert same_state(model, state)


@pytest.mark.parametrize("additive", [False, True])
def test_a_causal_mask_as_long_as_a_batch_is_not_taken_for_samples(additive):
    layer, data = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True).eval(), torch.randn(40, 35, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(35)  # 35 of the 40 samples are fitted on
    batches = [(part, mask if additive else mask < 0) for part in data.split(8)]
    pruner = Pruner(layer, batches[0], sparsity=0.3, recover=2)
    pruner.step(1.0, calibration=batches)
    assert pruner.summary()["drift"]["samples"] == 5


@dataclass
class Inputs:
    rows: torch.Tensor


def test_small_batches_inside_a_dataclass():
    model, batches = Net(lambda net, x: net.a(x.rows), a=mlp(3)), [Inputs(part) for part in features()[:16].split(2)]
    assert prune(model, batches[0], batches, sparsity=0.5, recover=2).a[0].out_features < model.a[0].out_features
