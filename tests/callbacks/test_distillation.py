"""`distill` for networks that return only their losses in training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, Network, fit, trainer_with
from tests.helpers import relative_error
from tests.tasks.models import faster_rcnn, picture_list, retinanet, ssd

pytestmark = pytest.mark.filterwarnings("error:distill has no effect")
AT_ONCE = {"end_epoch": 0, "criterion": "l1", "verbose": False}


class Detector(LightningModule):
    """Its own loss counts for nothing, so only the distillation moves it."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, images):
        target = {"boxes": images[0].new_tensor([[4, 4, 20, 24]]), "labels": torch.tensor([1], device=self.device)}
        return 0 * sum(self.network(images, [target] * len(images)).values())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def raw_scores(detector, images):
    """The logits for each anchor, from a hook on torchvision's own head."""
    head, seen = detector.rpn.head if hasattr(detector, "rpn") else detector.head, []
    with head.register_forward_hook(lambda *call: seen.append(call[-1])), torch.no_grad():
        detector.eval()(images)
    return seen[0]["cls_logits"] if isinstance(seen[0], dict) else seen[0][0][0]


@pytest.mark.parametrize("build", [faster_rcnn, retinanet, ssd])
def test_a_detector_follows_the_dense_one(build):
    dense, images = build(), picture_list()

    def error(distill, steps):
        module = Detector(copy.deepcopy(dense).train())
        pruning = PruningCallback(sparsity=0.3, **AT_ONCE, distill=distill)
        trainer_with(pruning, max_epochs=1).fit(module, DataLoader([images] * steps, None))
        assert all(part.training for part in module.modules())
        return relative_error(raw_scores(module.network, images), raw_scores(dense, images))

    assert error(1.0, 20) < 0.8 * error(0.0, 1)


class GivesItsLoss(Network):
    def forward(self, images, labels=None):
        logits = super().forward(images)
        return {"loss": F.cross_entropy(logits, labels)} if self.training and labels is not None else logits


class Scored(Module):
    def __init__(self, gives_its_loss, manual):
        super().__init__()
        self.automatic_optimization, self.gives_its_loss = not manual, gives_its_loss
        self.network.__class__ = GivesItsLoss

    def training_step(self, batch):
        loss = self.network(*batch)["loss"] if self.gives_its_loss else super().training_step(batch)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()


@pytest.mark.parametrize("manual", [False, True])
def test_a_network_that_returns_its_loss_trains_as_one_that_returns_logits(manual):
    def trained(gives_its_loss):
        module = Scored(gives_its_loss, manual).double()
        fit(module, PruningCallback(keep_macs=0.5, **AT_ONCE, distill=1.0), max_epochs=1, precision="64-true")
        return module.state_dict()

    torch.testing.assert_close(trained(True), trained(False))
