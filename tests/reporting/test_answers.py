"""The dense and the pruned model's answers, side by side."""

import base64
import copy
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.model.example import Example
from prune_kit.reporting.answers import Words, side_by_side, task_metric
from tests.helpers import Net


def batches_of(model, inputs, task):
    with torch.no_grad():
        return Batches([inputs], Example((inputs[:1],)), copy.deepcopy(model).eval(), task)


def worst_cells(parts):
    return re.findall("<td>(.*?)</td>", parts[parts.index('<tr><th colspan="3">The worst</th></tr>') + 1])


def pixels(cell):
    return np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', cell)[1]))).convert("RGB"))


def test_the_worst_sample_comes_first_with_both_answers():
    dense, inputs = nn.Linear(2, 1), torch.randn(128, 2)
    pruned, batches = copy.deepcopy(dense), batches_of(dense, inputs, "regression")
    pruned.weight.data[0, 0] = 0
    held = torch.cat([call.args[0] for call in batches.held_out])
    worst = held[held[:, 0].abs().argmax()]
    cells = worst_cells(side_by_side(batches, pruned, Words()))
    shown = [float(number) for cell in cells for number in re.sub("<.*?>", "", cell).split(",")]
    assert shown == pytest.approx([*worst.tolist(), dense(worst).item(), pruned(worst).item()], rel=1e-3)
    assert f"on {len(held)} samples" in "".join(task_metric(batches, pruned))


def test_a_class_name_stays_text():
    dense = nn.Linear(2, 3)
    parts = side_by_side(batches_of(dense, torch.randn(16, 2), "classification"), dense, Words({0: "<img>"}.get))
    assert all("&lt;img&gt;" in cell and "class 2" in cell for cell in worst_cells(parts)[1:])


def test_masks_show_where_the_classes_lie():
    def halves(sign):
        left = torch.tensor([1.0] * 6 + [-1.0] * 2).expand(8, 8)
        return Net(lambda net, x: net.a(x) * 0 + sign * torch.stack([left, -left]), a=nn.Conv2d(3, 2, 1))

    batches = batches_of(halves(1), torch.ones(16, 3, 8, 8), "segmentation")
    _, dense, pruned = worst_cells(side_by_side(batches, halves(-1), Words({0: "sky", 1: "road"}.get)))
    assert "sky 75%" in dense and "road 75%" in pruned
    assert (pixels(dense)[0, 0] == pixels(pruned)[0, 7]).all() and (pixels(dense)[0, 0] != pixels(dense)[0, 7]).any()


def test_pictures_share_the_dense_ones_scale():
    dense = nn.Conv2d(3, 3, 1, bias=False)
    dense.weight.data = torch.eye(3)[..., None, None]
    (darker := copy.deepcopy(dense)).weight.data *= 0.5
    cells = worst_cells(side_by_side(batches_of(dense, torch.rand(16, 3, 8, 8), "regression"), darker, Words()))
    assert pixels(cells[1]).max() == 255 and pixels(cells[2]).max() == pytest.approx(127, abs=5)


def test_boxes_in_pixels_lie_at_their_place_in_the_image():
    def detect(net, images):
        scores = (net.a(torch.stack(list(images))).mean((1, 2, 3)) * 0 + torch.tensor([[2.0], [-2.0]])).T.sigmoid()
        boxes = torch.tensor([[4.0, 2, 12, 8], [0, 0, 5, 5]])
        return [{"boxes": boxes, "scores": own, "labels": torch.tensor([1, 0])} for own in scores]

    dense = Net(detect, a=nn.Conv2d(3, 2, 1))
    batches = batches_of(dense, list(torch.rand(16, 3, 8, 16)), None)
    cell = worst_cells(side_by_side(batches, dense, Words({1: "dog"}.get)))[2]
    assert "left:25.0%;top:25.0%;width:50.0%;height:75.0%" in cell and "dog 88%" in cell and "class 0" not in cell
