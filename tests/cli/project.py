"""Someone else's project: a module, its data and a plain network, which the command reaches by class path."""

from signal import raise_signal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError


def network(width=32):
    return nn.Sequential(
        nn.Conv2d(4, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 4),
    )


class Module(LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(width)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def samples():
    """The label is the brightest channel."""
    labels = torch.arange(64) % 4
    noise = torch.randn(64, 4, 6, 6, generator=torch.Generator().manual_seed(0))
    return noise + F.one_hot(labels)[:, :, None, None], labels


class Data(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*samples()), 16)

    def val_dataloader(self):
        return self.train_dataloader()


class LargeImages(Data):
    def train_dataloader(self):
        images, labels = samples()
        return DataLoader(TensorDataset(F.interpolate(images, 32), labels), 16)


class NoValidation(LightningDataModule):
    def train_dataloader(self):
        return Data().train_dataloader()


class LogsWidth(Module):
    """Each of its metrics falls with any cut."""

    def __init__(self):
        super().__init__()
        self.distance = MeanAbsoluteError()

    def validation_step(self, batch):
        width = float(self.net[0].out_channels + self.net[3].out_channels)
        self.distance(torch.tensor([width]), torch.zeros(1))
        self.log_dict({"val_mse": width, "val_top1": width, "val_score": width, "gap": self.distance})


class ModuleWithData(Module):
    def train_dataloader(self):
        return Data().train_dataloader()


class Wrapper(Module):
    def __init__(self, lr: float = 0.02):
        super().__init__(lr=lr)
        self.head = nn.Linear(4, 4)

    def forward(self, images):
        return self.head(self.net(images))


class Buggy(Module):
    def training_step(self, batch):
        return int("a bug")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.example_input_array = {"images": torch.randn(1, 4, 6, 6), "offset": torch.randn(1, 4)}

    def forward(self, images, offset):
        logits = self.net(images) + offset
        return {"logits": logits, "best": logits.amax(1)}


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Overfits(Module):
    """Its score is best in epoch 0, and next best in epoch 3."""

    def validation_step(self, batch):
        self.log("val_loss", abs(self.current_epoch - 3.0) if self.current_epoch else -1.0)


class Interrupted(Module):
    def __init__(self, signal: int, lr: float = 0.02):
        super().__init__(lr=lr)
        self.signal = signal

    def on_train_epoch_end(self):
        raise_signal(self.signal)


class Scans(LightningDataModule):
    """The loader gives pixels up to 255 after their ids, and a hook scales them."""

    def train_dataloader(self):
        rows = [{"id": torch.ones(4, 6, 6), "scan": image * 50 + 100, "label": y} for image, y in zip(*samples())]
        return DataLoader(rows, 16)

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"scan": (batch["scan"] - 100) / 50}


class ByKey(Module):
    """`door` is the way in which its step reaches the network."""

    def __init__(self, door: str = "call"):
        super().__init__()
        self.door = door

    def training_step(self, batch):
        run = {"call": self, "forward": self.forward, "net": self.net}[self.door]
        return F.cross_entropy(run(batch["scan"]), batch["label"])

    def validation_step(self, batch):
        self.log("val_bytes", float(self(batch["scan"]).element_size()))


class NoForward(ByKey):
    forward = LightningModule.forward
    validation_step = LightningModule.validation_step


class ScalesInside(Module):
    def forward(self, images):
        return self.net(images / 4)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0] / 4), batch[1])


class Sorted(Data):
    def train_dataloader(self):
        images, labels = samples()
        return DataLoader(TensorDataset(images[labels.argsort()], labels.sort().values), 8)


class Pictures(Data):
    def train_dataloader(self):
        return DataLoader(TensorDataset(samples()[0], samples()[0]), 16)


def denoiser():
    return nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 1))


def always_first(outputs=4, channels=4):
    layers = nn.Conv2d(channels, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs)
    layers[-1].bias.data[0] += 10
    return nn.Sequential(*layers)


def distance(pruned, dense):
    return (pruned - dense).square().mean()


class Distilled(Module):
    """Training also runs a teacher, and a second head that the forward lacks."""

    def __init__(self):
        super().__init__()
        self.teacher, self.second = network().requires_grad_(False), nn.Conv2d(32, 4, 1)

    def training_step(self, batch):
        logits, second = self(batch[0]), self.second(self.net[:3](batch[0])).mean((2, 3))
        return F.mse_loss(logits, self.teacher(batch[0])) + F.cross_entropy(second, batch[1])


class Missing(Data):
    def setup(self, stage):
        raise FileNotFoundError("The scans are on another machine.")
