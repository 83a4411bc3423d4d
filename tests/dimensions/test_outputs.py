"""Outputs whose values or axes are not simply those of an enlarged map."""

import pytest
import torch

from prune_kit import Pruner, load, prune, save
from tests.dimensions.models import Locator, UNet, smooth, spots

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


class Pose(UNet):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, x):
        return self.answer(super().forward(x))


def cut(model, dimension):
    options = {"keep_macs": 0.7, "dimensions": [dimension], "recover": 0, "verbose": False}
    return prune(model.eval(), smooth(2), calibration=[smooth(8)], **options)


def distributions(maps):
    flat = maps.flatten(2)
    return flat.softmax(2).view_as(maps), flat.log_softmax(2).view_as(maps), maps.sigmoid()


def peaks(maps):
    places = maps.flatten(2).argmax(2)
    return maps, torch.stack([places % maps.shape[3], places // maps.shape[3]], 2)


def expected_columns(maps):
    return maps, (distributions(maps)[0].sum(2) * torch.arange(maps.shape[3])).sum(2)


@pytest.mark.parametrize("dimension", ["resolution", "upsampling"])
def test_a_heat_map_still_adds_up_to_one(dimension, tmp_path):
    save(cut(dense := Pose(distributions), dimension), path := tmp_path / "small.pt")
    small, x = load(Pose(distributions), path), smooth(2, 48, 64)
    for training in (False, True):
        probabilities, logarithms, scores = small.train(training)(x)
        torch.testing.assert_close(probabilities.sum((2, 3)), torch.ones(2, 5))
        torch.testing.assert_close(logarithms.exp().sum((2, 3)), torch.ones(2, 5))
        assert abs(scores.mean() - dense(x)[2].mean()) < 0.1


@pytest.mark.parametrize("answer", [peaks, expected_columns])
def test_an_upsampling_stays_if_keypoints_are_read_from_its_map(answer):
    pruner = Pruner(Pose(answer).eval(), smooth(2), keep_macs=0.7, dimensions=["channels", "upsampling"], round_to=1)
    assert "pixels of the last map" in pruner.protected["upsampling"]


@pytest.mark.parametrize("dimension", ["resolution", "upsampling"])
def test_a_map_is_enlarged_in_a_call_that_gives_it_other_axes(dimension):
    small, x = cut(Pose(lambda maps: maps[:, :1]), dimension), smooth(2, 48, 64)
    expected = small(x)
    small.answer = lambda maps: maps[:, :1].squeeze()
    for model in (small, torch.compile(small, fullgraph=True, backend="eager")):
        torch.testing.assert_close(model(x[:1]), expected[0, 0])
    small.answer = lambda maps: (maps.argmax(1), maps.mean((2, 3)))
    assert [one.shape for one in small(x)] == [(2, 48, 64), (2, 5)]


def located(answer):
    options = {"keep_macs": 0.3, "dimensions": ["resolution"], "recover": 0, "verbose": False}
    return prune(Locator(answer).eval(), spots(2), calibration=[spots(16)], **options)


def test_coordinates_with_only_a_batch_axis_are_scaled_for_any_batch():
    def answer(x, y, height, width):
        return x, y

    images = spots(5)
    torch.testing.assert_close(located(answer)(images), Locator(answer)(images), rtol=0, atol=1.5)


def test_coordinates_in_other_columns_than_the_examples_raise():
    small = located(lambda x, y, height, width: torch.stack([x, y], 1))
    small.answer = lambda x, y, height, width: torch.stack([x, y, x, y], 1)
    with pytest.raises(RuntimeError, match="4 columns"):
        small(spots(2))
