from itertools import islice

import pytest
import torch
from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.stream import TrainingData
from prune_kit.model.example import Example


class Pooled(nn.Module):
    def __init__(self, kind="masked"):
        super().__init__()
        self.kind, self.embed, self.head = kind, nn.Embedding(5000, 8), nn.Linear(8, 3)
        self.positions = nn.Parameter(torch.randn(40, 8))

    def forward(self, input_ids, attention_mask):
        states = self.embed(input_ids) + (self.positions if self.kind == "one length" else 0)
        if self.kind == "pools the padding":
            return self.head(states.mean(1))
        return self.head((states * attention_mask[..., None]).sum(1))


def sentences(count, length=None, left=False):
    """Each sentence repeats its own number."""
    lengths, batches = (torch.rand(count) ** 3 * 38 + 2).long(), []
    for numbers in torch.arange(count).split(32):
        mask = (torch.arange(length or lengths[numbers].max()) < lengths[numbers, None]).long()
        mask = mask.flip(1) if left else mask
        batches.append({"input_ids": (numbers[:, None] + 1) * mask, "attention_mask": mask})
    return batches, lengths


def training_data(model, data, effort="normal"):
    batches = Batches(data, Example((), data[0]), model.requires_grad_(False), "regression", effort)
    return batches, TrainingData(batches)


def test_every_sentence_is_trained_on_whole_and_with_little_padding():
    data, lengths = sentences(2400)
    batches, training = training_data(Pooled(), data, "quick")
    assert batches.reader.samples_left
    calls = [call.kwargs for _, call in islice(training.stream(), 200)]
    for call in calls:
        assert torch.equal(call["attention_mask"].sum(1), lengths[call["input_ids"][:, 0] - 1])
    seen = torch.cat([call["input_ids"][:, 0] for call in calls]).unique()
    held = torch.cat([call.kwargs["input_ids"][:, 0] for call in batches.held_out])
    assert torch.equal(torch.cat([seen, held]).sort().values, torch.arange(2400) + 1)
    assert torch.cat([call["attention_mask"].flatten() for call in calls]).float().mean() > 0.9
    counted = batches.first.kwargs["input_ids"].shape[1]
    assert training.work == pytest.approx(float(lengths.float().mean()) / counted, rel=0.15)


@pytest.mark.parametrize(("kind", "left"), [("pools the padding", False), ("one length", False), ("masked", True)])
def test_padding_stays_where_the_model_needs_it(kind, left):
    _, training = training_data(Pooled(kind), sentences(128, 40, left)[0])
    assert {call.kwargs["input_ids"].shape[1] for _, call in islice(training.stream(), 20)} == {40}
    assert training.work == 1
