"""A tiny model for each task, and for each form that a task's outputs take."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from tests.helpers import Net, conv


def pictures(count=8, side=16):
    return F.interpolate(torch.randn(count, 3, 4, 4), side, mode="bilinear")


def picture_list():
    return [pictures(1, side)[0].sigmoid() for side in (32, 40)]


def features():
    return torch.randn(32, 8)


def sentences(count=8, length=10):
    mask = (torch.arange(length) < torch.randint(3, length + 1, (count, 1))).long()
    mask[0] = 1
    return {"input_ids": torch.randint(5, 50, (count, length)) * mask, "attention_mask": mask}


def body(*head):
    return nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), *head)


def mlp(outputs, *ending):
    return nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, outputs), *ending)


def trained(outputs, loss):
    """On the targets that `loss` makes of a linear function of the input."""
    model, x = mlp(outputs), torch.randn(256, 8)
    truth, optimizer = x @ torch.randn(8, outputs) / 8**0.5, torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        loss(model(x), truth).backward()
        optimizer.step()
    return model


def one_class(logits, truth):
    return F.cross_entropy(logits, truth.argmax(1))


def labels_above(threshold, logits, truth):
    return F.binary_cross_entropy_with_logits(logits, (truth > threshold).float())


def bert(kind, **more):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    return getattr(transformers, kind)(transformers.BertConfig(vocab_size=50, initializer_range=0.3, **sizes, **more))


def gpt(**more):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, initializer_range=0.3, **sizes, **more))


def mean_pooled(net, input_ids, attention_mask):
    states, mask = net.bert(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
    return (states * mask).sum(1) / mask.sum(1)


class MeanPooled(nn.Module):
    forward = mean_pooled

    def __init__(self):
        super().__init__()
        self.bert = bert("BertModel")


def queries(net, x):
    rows = net.body(x).flatten(2).mT
    return {"logits": 20 * net.classes(rows), "pred_boxes": (5 * net.boxes(rows)).sigmoid()}


def refined_queries(net, x):
    """As in RT-DETR, a first head proposes the boxes that a second refines, and all are returned."""
    rows = net.body(x).flatten(2).mT
    first = {"first_logits": 20 * net.classes(rows), "first_boxes": (5 * net.boxes(rows)).sigmoid()}
    rows = net.decoder(rows)
    steps = torch.stack([first["first_boxes"].flip(1), (5 * net.boxes(rows)).sigmoid()], 1)
    return {"logits": 20 * net.classes(rows), "pred_boxes": steps[:, -1], "steps": steps, **first}


def anchors(net, x):
    maps = net.body(x)
    boxes, logits = maps.flatten(2).split([4, 3], 1)
    return torch.cat([8 * F.softplus(5 * boxes), (20 * logits).sigmoid()], 1), {"feats": [maps]}


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, 8, 3, 2, 1))
    layers.out_channels = 8
    return layers


def decisive(detector):
    """Untrained, all of a detector's scores are alike."""
    for layer in detector.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=1)
    return detector


SIZES = {"min_size": 32, "max_size": 48}


def faster_rcnn():
    head = detection.faster_rcnn.TwoMLPHead(8 * 4, 32), detection.faster_rcnn.FastRCNNPredictor(32, 3)
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0,),)),
        "box_head": head[0],
        "box_predictor": head[1],
    }
    pool = detection.faster_rcnn.MultiScaleRoIAlign(["0"], 2, 1)
    return decisive(detection.FasterRCNN(backbone(), box_roi_pool=pool, rpn_post_nms_top_n_test=8, **parts, **SIZES))


def retinanet():
    generator = AnchorGenerator(((16,),), ((1.0,),))
    return decisive(detection.RetinaNet(backbone(), 3, anchor_generator=generator, score_thresh=0.01, **SIZES))


def ssd():
    layers = backbone()
    layers.out_channels = [8]
    return decisive(detection.ssd.SSD(layers, DefaultBoxGenerator([[2]]), (32, 32), 3))


class Case(NamedTuple):
    task: str
    build: object
    batch: object


MODELS = {
    "pooled head": Case(
        "classification", lambda: body(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)), pictures
    ),
    "trained, two classes": Case("classification", partial(trained, 2, one_class), features),
    "trained, ten classes": Case("classification", partial(trained, 10, one_class), features),
    "one logit": Case("classification", lambda: Net(lambda net, x: 6 * (30 * net.a(x)).tanh(), a=mlp(1)), features),
    "trained, many labels": Case("classification", partial(trained, 20, partial(labels_above, 0.8)), features),
    "softmax": Case("classification", lambda: mlp(3, nn.Softmax(1)), features),
    "text classifier": Case("classification", partial(bert, "BertForSequenceClassification"), sentences),
    "masks": Case("segmentation", lambda: body(conv(16, 6)), pictures),
    "masks by key": Case("segmentation", lambda: Net(lambda net, x: {"out": net.a(x)}, a=body(conv(16, 2))), pictures),
    "masks from a sum": Case(
        "segmentation",
        lambda: Net(lambda net, x: {"out": net.a(x) + net.b(x)}, a=body(conv(16, 2)), b=conv(3, 2)),
        pictures,
    ),
    "depth": Case(
        "regression", lambda: Net(lambda net, x: (1e3 * net.a(x)).relu()[:, 0], a=body(conv(16, 1))), pictures
    ),
    "bounded depth": Case(
        "regression", lambda: Net(lambda net, x: 10 * net.a(x).sigmoid(), a=body(conv(16, 1))), pictures
    ),
    "bounded ratings": Case("regression", lambda: Net(lambda net, x: 4 * net.a(x).sigmoid() + 1, a=mlp(3)), features),
    "mask with no channel": Case(
        "segmentation", lambda: Net(lambda net, x: (net.a(x) - 4).sigmoid()[:, 0], a=body(conv(16, 1))), pictures
    ),
    "spectrum": Case("regression", lambda: Net(lambda net, x: torch.fft.fft(net.a(x)), a=mlp(8)), features),
    "counts": Case("regression", partial(trained, 6, lambda ours, truth: F.mse_loss(ours, truth.exp())), features),
    "language model": Case("tokens", gpt, sentences),
    "tagger": Case("tokens", partial(bert, "BertForTokenClassification", num_labels=4), sentences),
    "unit vectors": Case("embedding", lambda: Net(lambda net, x: F.normalize(net.a(x)), a=mlp(32)), features),
    "mean-pooled": Case("embedding", MeanPooled, sentences),
    "encoder": Case("embedding", partial(bert, "BertModel"), sentences),
    "trained regressor": Case("regression", partial(trained, 3, F.mse_loss), features),
    "trained wide regressor": Case("regression", partial(trained, 12, F.mse_loss), features),
    "coordinates": Case("regression", lambda: mlp(8, nn.Sigmoid()), features),
    "restorer": Case("regression", lambda: Net(lambda net, x: x + net.a(x), a=body(conv(16, 3))), pictures),
    "queries": Case(
        "detection",
        lambda: Net(queries, body=body(nn.AvgPool2d(4)), classes=nn.Linear(16, 4), boxes=nn.Linear(16, 4)),
        pictures,
    ),
    "refined queries": Case(
        "detection",
        lambda: Net(
            refined_queries,
            body=body(nn.AvgPool2d(4)),
            decoder=nn.Linear(16, 16),
            classes=nn.Linear(16, 3),
            boxes=nn.Linear(16, 4),
        ),
        pictures,
    ),
    "anchors": Case("detection", lambda: Net(anchors, body=body(nn.AvgPool2d(4), conv(16, 7))), pictures),
    "two stages": Case("detection", faster_rcnn, picture_list),
    "one stage": Case("detection", retinanet, picture_list),
    "softmax over anchors": Case("detection", ssd, picture_list),
}
