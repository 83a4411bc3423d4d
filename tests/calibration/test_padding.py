import pytest
import torch
from torch import nn

from prune_kit import prune
from prune_kit.calibration.calls import as_call
from prune_kit.model.example import Example
from prune_kit.model.padding import real_positions
from tests.helpers import relative_error
from tests.tasks.models import bert, gpt, sentences

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 3)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 2)

    def forward(self, ids, padding=None):
        return self.head(self.layers(self.embed(ids), src_key_padding_mask=padding)[:, 0])


class Steps(Encoder):
    """A value for each step with no axis of its own, and classes on the second axis."""

    def __init__(self):
        super().__init__()
        self.value, self.head = nn.Linear(16, 1), nn.Conv1d(16, 3, 1)

    def forward(self, ids, padding=None):
        states = self.layers(self.embed(ids), src_key_padding_mask=padding)
        return self.value(states)[..., 0], self.head(states.mT).softmax(1)


def as_tuple(batch):
    return batch["input_ids"], batch["attention_mask"] == 0


@pytest.mark.parametrize(
    ("build", "form"),
    [
        (lambda: bert("BertForSequenceClassification"), dict),
        (gpt, dict),
        (Encoder, as_tuple),
        (lambda: bert("BertForQuestionAnswering"), dict),
        (Steps, as_tuple),
    ],
)
def test_what_lies_under_the_padding_changes_nothing(build, form):
    model, data = build().eval(), [sentences(length=length) for length in (10, 12, 10, 12)]
    others = [one | {"input_ids": one["input_ids"].masked_fill(one["attention_mask"] == 0, 7)} for one in data]
    one, other = (
        prune(model, form(data[0]), list(map(form, each)), sparsity=0.5, recover=3) for each in (data, others)
    )
    weights = (nn.utils.parameters_to_vector(small.parameters()) for small in (one, other))
    assert relative_error(*weights) < 1e-3


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_masks_sense_is_told_by_its_edge(left, inverted):
    real = sentences()["attention_mask"].bool().flip([1] * left)
    assert torch.equal(real_positions("src_mask", real ^ inverted), real)
    assert real_positions("token_type_ids", real) is real_positions("mask", torch.eye(6).roll(1, 1)[:4]) is None


def test_a_mask_that_the_example_lacks_is_passed_or_refused_by_name():
    batch = sentences() | {"labels": torch.ones(8), "special_tokens_mask": torch.ones(8, 10)}
    example = Example((), {"input_ids": batch["input_ids"]})
    for parameters in (["input_ids", "attention_mask", "labels"], ["input_ids", "**"]):
        assert list(as_call(batch, example, parameters).kwargs) == ["input_ids", "attention_mask"]
    with pytest.raises(ValueError, match="have 'attention_mask', which the model is not given"):
        as_call(batch, example, ["input_ids"])
    call = as_call((*as_tuple(batch), batch["labels"]), Example((batch["input_ids"],)), ["ids", "padding"])
    assert torch.equal(call.kwargs["padding"], batch["attention_mask"] == 0)


def test_the_examples_mask_is_not_laid_over_other_sentences():
    assert list(as_call({"input_ids": torch.ones(8, 10)}, Example((), sentences())).kwargs) == ["input_ids"]


def test_a_left_padded_key_padding_mask_is_read_by_its_name():
    padding = torch.tensor([[True, True, False, False]])
    assert torch.equal(real_positions("src_key_padding_mask", padding), ~padding)


def test_labels_are_not_taken_for_a_mask_or_a_setting():
    ids, names = sentences()["input_ids"], ["input_ids", "attention_mask", "use_cache"]
    assert not as_call((ids, ids.roll(1, 1)), Example((ids,)), names).kwargs
    example = Example((), {"input_ids": ids, "use_cache": False})
    assert as_call((ids, torch.ones(8)), example, names).kwargs["use_cache"] is False
    assert list(as_call(ids, Example((), sentences()), names).kwargs) == ["input_ids"]


def test_a_batchs_keys_reach_positional_inputs_by_name():
    example, batch = Example(tuple(sentences().values())), sentences()
    call = as_call(batch, example, ["input_ids", "attention_mask"])
    assert call.args[0] is batch["input_ids"] and call.args[1] is batch["attention_mask"]
