import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.dimensions.models import UNet
from tests.helpers import block, macs

SHAPE = (3, 6, 6)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Network(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = block(3, width)
        self.body = nn.Sequential(block(width, width), block(width, width))
        self.head = nn.Linear(width, 4)

    def forward(self, images):
        features = self.stem(images)
        return self.head((features + self.body(features)).mean((2, 3)))


def transformer():
    """With a table of positions, heads and blocks. It takes `large_images`."""
    from timm.models import VisionTransformer

    module = Module(lambda weights: torch.optim.Adam(weights, 3e-3))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        module.network = VisionTransformer(8, 2, num_classes=4, embed_dim=16, depth=2, num_heads=4, mlp_ratio=1)
    return module


class Module(LightningModule):
    """With no forward and no example input, as many real ones are."""

    def __init__(self, optimizer=None, width=32):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.network = Network(width)
        self.make_optimizer = optimizer

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        make = self.make_optimizer or (lambda weights: torch.optim.SGD(weights, 0.05, 0.9, weight_decay=1e-3))
        optimizer = make(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Segmenter(Module):
    """A U-Net that is to paint each image in its class. It takes the images of any loader here."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.network = UNet("transposed")

    def training_step(self, batch):
        return F.cross_entropy(self.network(F.interpolate(batch[0], 16)), batch[1].view(-1, 1, 1).expand(-1, 16, 16))

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)


def samples(count=32):
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(count) % 4
    colours = torch.randn(4, 3, 1, 1, generator=generator)
    return torch.randn(count, *SHAPE, generator=generator) + colours[labels], labels


def loader(count=32, **options):
    return DataLoader(TensorDataset(*samples(count)), 8, **options)


def large_images():
    images, labels = samples(16)
    return DataLoader(TensorDataset(F.interpolate(images, 8), labels), 8)


def trainer_with(*callbacks, **options):
    defaults = QUIET | {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0}
    defaults |= {} if "max_steps" in options else {"max_epochs": 5}
    return Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(module, *callbacks, data=None, validation=None, ckpt_path=None, **options):
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(
        module, loader() if data is None else data, validation or loader(), ckpt_path=ckpt_path, weights_only=True
    )
    return trainer


def conv_weights(model):
    return [layer.weight.detach() for layer in model.modules() if isinstance(layer, nn.Conv2d)]


def zeros(model):
    """The share of the conv weights that are exactly zero."""
    return float(torch.cat([(weight == 0).flatten() for weight in conv_weights(model)]).float().mean())


def share_of_macs(network):
    weight = next(network.parameters())
    return macs(network.eval(), torch.randn(1, *SHAPE).to(weight)) / macs(Network(), torch.randn(1, *SHAPE))


class Watch(Callback):
    """Records a function of the trainer before each training batch."""

    def __init__(self, read):
        self.read, self.seen = read, []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append(self.read(trainer))


def watch_zeros():
    return Watch(lambda trainer: zeros(trainer.lightning_module.network))
