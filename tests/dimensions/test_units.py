"""Outputs whose values follow the size of the image. The dense model's own answer is the reference."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prune_kit import Pruner, load, prune, save
from tests.dimensions.models import smooth, spots
from tests.dimensions.test_outputs import Pose
from tests.helpers import macs, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
RESIZE = {"keep_macs": 0.3, "dimensions": ["resolution"], "recover": 0}


class Reader(nn.Module):
    """Its layers hand the image's brightness on, and `answer` makes the output from that."""

    def __init__(self, answer):
        super().__init__()
        # No inner module holds both, so the resize has to go around the answer too.
        self.first, self.second, self.answer = nn.Conv2d(3, 4, 1, bias=False), nn.Conv2d(4, 1, 1, bias=False), answer
        for layer in (self.first, self.second):
            nn.init.constant_(layer.weight, 1 / layer.in_channels)

    def forward(self, images):
        return self.answer(self.second(self.first(images)))


def density(light):
    """Its sum is the brightness of the spot, at any size."""
    return light / light.sum((2, 3), keepdim=True) * (1 + light.amax((2, 3), keepdim=True))


def flow(light):
    """How far each pixel is from the spot, and its brightness."""
    rows, columns = torch.arange(light.shape[2])[:, None], torch.arange(light.shape[3])
    x, y = ((light * place).sum((2, 3), keepdim=True) / light.sum((2, 3), keepdim=True) for place in (columns, rows))
    return torch.cat(torch.broadcast_tensors(x - columns, y - rows, light), 1)


ANSWERS = {
    "area": lambda light: light.sum((2, 3)),
    "area of the batch": lambda light: light.sum(),
    "pixels above a level": lambda light: (light > 0.2).sum((1, 2, 3)),
    "density": density,
    "count": lambda light: density(light).sum((1, 2, 3)),
    "flow": flow,
    "flow, channels last": lambda light: flow(light).permute(0, 2, 3, 1),
    "flow as tokens": lambda light: flow(light).flatten(2).mT,
}


def resized(answer):
    """The example is noise, which shows no unit."""
    pruner = Pruner(Reader(answer).eval(), torch.rand(2, 3, 32, 48), **RESIZE)
    pruner.step(1.0, calibration=[spots(16)])
    return pruner


@pytest.mark.parametrize("name", ANSWERS)
def test_values_are_those_of_the_dense_model(name, tmp_path):
    save(resized(ANSWERS[name]).shrink(), path := tmp_path / "small.pt")
    dense = Reader(ANSWERS[name])
    small = load(copy.deepcopy(dense), path)
    for x, training in [(spots(3), False), (spots(3, 90, 50), name != "area of the batch")]:
        assert relative_error(small.train(training)(x).float(), dense(x).float()) < 0.1
        assert macs(small, x) < 0.35 * macs(dense, x)


def test_a_flow_compiles_and_exports():
    small, x = resized(flow).shrink(), spots(2, 40, 64)
    free = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    program = torch.export.export(small, (spots(2),), dynamic_shapes=free).module()
    for model in (program, torch.compile(small, fullgraph=True, backend="eager")):
        torch.testing.assert_close(model(x), small(x))


def test_a_state_from_before_the_resize_knows_the_units():
    first, second = (Pruner(Reader(flow).eval(), spots(2), **RESIZE) for _ in range(2))
    first.step(0.5, calibration=[spots(16)])
    second.load_state_dict(first.state_dict())
    second.step(1.0)
    assert relative_error(second.shrink()(x := spots(3)), Reader(flow)(x)) < 0.1


def peaks(light):
    return (light == F.max_pool2d(light, 3, 1, 1)) * light


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(lambda light: light.sum((2, 3)).sqrt(), "neither its sides nor its area"), (peaks, "height of its peaks")],
)
def test_values_that_cannot_be_brought_back_keep_the_image_whole(answer, reason):
    dense, x = Reader(answer).eval(), spots(16)
    with pytest.warns(UserWarning, match=reason), pytest.raises(ValueError, match=reason):
        prune(dense, x[:2], [x], **RESIZE)
    with pytest.warns(UserWarning, match=reason):
        small = prune(dense, x[:2], [x], keep_macs=0.5, dimensions="all", recover=0, round_to=1, verbose=False)
    assert macs(small, x) <= 0.5 * macs(dense, x) and small.first.out_channels == 2


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda maps: (maps, maps.sum((2, 3))), "sum over the positions"),
        (lambda maps: maps + torch.arange(maps.shape[3]), "measured in its own pixels"),
    ],
)
def test_an_upsampling_stays_if_values_follow_the_size_of_its_map(answer, reason):
    pruner = Pruner(Pose(answer).eval(), smooth(2), keep_macs=0.7, dimensions=["channels", "upsampling"], round_to=1)
    assert reason in pruner.protected["upsampling"]
