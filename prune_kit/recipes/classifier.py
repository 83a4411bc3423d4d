"""LightningModules that train and score an image classifier."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy

from prune_kit.callbacks.length import elapsed_fraction, has_other_limit
from prune_kit.model.example import Example
from prune_kit.model.nested import logits_of
from prune_kit.recipes.hub import is_hub_model
from prune_kit.recipes.networks import IMAGE_SHAPE, card_of, classifier_network, preprocessing_of

_WARM_UP = 0.15
_AUXILIARY_WEIGHT = 0.3
_LARGEST_SMALL_IMAGE = 64


class Scored(LightningModule):
    """Logs the top-1 accuracy and the loss of a network that maps images to logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._score(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._score(batch, "test")

    def _score(self, batch: tuple[Tensor, Tensor], stage: str) -> None:
        images, labels = batch
        logits = logits_of(self(images))
        accuracy = multiclass_accuracy(logits.argmax(1), labels, average="micro", validate_args=False)
        metrics = {f"{stage}_acc": accuracy, f"{stage}_loss": F.cross_entropy(logits, labels)}
        self.log_dict(metrics, prog_bar=True, sync_dist=True, batch_size=len(labels))


def classes_scored(network: nn.Module, batch: Any) -> int:
    """How many classes `Scored` would tell apart in this batch, or 0 if it has no class labels that fit the network."""
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(one, Tensor) for one in batch)):
        return 0
    inputs, labels = batch
    if labels.shape != inputs.shape[:1] or labels.dtype != torch.long:
        return 0
    try:
        logits = logits_of(Example((inputs[:2],)).run(network))
    except (ValueError, TypeError):
        return 0
    fits = logits.shape[:-1] == labels[:2].shape and labels.min() >= 0 and max(labels.max(), 1) < logits.shape[1]
    return logits.shape[1] if fits else 0


class ImageClassifier(Scored):
    """An image classifier, trained by Nesterov SGD with a warm-up and a cosine decay.

    Args:
        arch: A torchvision name such as resnet18, or a timm or Hugging Face model, by its hub name or its folder.
        weights: Pretrained torchvision weights, such as DEFAULT. They are downloaded on first use.
        weights_preprocessing: Have a folder's images prepared as those weights expect, rather than as for ImageNet.
        num_classes: Number of classes. The command takes it from the data; otherwise the model's own.
        classes: The name of each class, by number. The command takes them from the data, and saves them with the model.
        image_shape: Channels, height and width. The command takes it from the data; otherwise the model's own.
        small_stem: Use a 3×3, stride-1 first conv and no first max-pool. By default, torchvision's on up to 64 pixels.
        lr: Peak learning rate.
        weight_decay: L2 penalty.
        label_smoothing: Label smoothing of the training loss.
        compile: Run the training step under torch.compile.
        channels_last: Keep weights and images in channels_last layout.

    Raises:
        ValueError: If `arch` is unknown, or a number is out of range.

    Example:
        >>> from prune_kit.recipes import ImageClassifier
        >>> ImageClassifier(arch="resnet18", num_classes=10, image_shape=(3, 32, 32)).network.fc.out_features
        10
    """

    def __init__(
        self,
        *,
        arch: str = "resnet18",
        weights: str | None = None,
        weights_preprocessing: bool = True,
        num_classes: int | None = None,
        classes: tuple[str, ...] | None = None,
        image_shape: tuple[int, int, int] | None = None,
        small_stem: bool | None = None,
        lr: float = 0.05,
        weight_decay: float = 5e-4,
        label_smoothing: float = 0.0,
        compile: bool = False,
        channels_last: bool = False,
    ) -> None:
        source = preprocessing_of(arch, weights if weights_preprocessing else None)
        shape = tuple(image_shape or (card_of(source).image_shape if source else IMAGE_SHAPE))
        count = len(classes) if num_classes is None and classes else num_classes
        if min(*shape, 1 if count is None else count) < 1:
            raise ValueError(f"num_classes and image_shape must be positive, got {num_classes} and {image_shape}.")
        if not (0 < lr < math.inf and 0 <= weight_decay < math.inf and 0 <= label_smoothing <= 1):
            raise ValueError(
                "lr must be above 0, weight_decay at least 0 and label_smoothing from 0 to 1, "
                f"got {lr}, {weight_decay} and {label_smoothing}."
            )
        is_small = max(shape[1:]) <= _LARGEST_SMALL_IMAGE and not is_hub_model(arch)
        small = is_small if small_stem is None else small_stem
        super().__init__(classifier_network(arch, weights, count, shape[0], small))
        self.save_hyperparameters()
        self.image_shape, self.classes = shape, classes
        self.lr, self.weight_decay, self.label_smoothing = lr, weight_decay, label_smoothing
        self.compiled = compile
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.network.to(memory_format=self.layout)
        self._check_image_shape(arch)

    def _check_image_shape(self, arch: str) -> None:
        try:
            with torch.no_grad():
                self.network.eval()(torch.zeros(1, *self.image_shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ValueError(
                f"{arch} can't take images of shape {self.image_shape}: {error} Set the data's image_size."
            ) from error
        self.network.train()

    def forward(self, images: Tensor) -> Any:
        return self.network(images.to(memory_format=self.layout))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = (_compiled_loss() if self.compiled else _loss)(self, *batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(
            self.parameters(), self.lr, momentum=0.9, nesterov=True, weight_decay=self.weight_decay
        )
        trainer = self.trainer
        steps = math.inf if (estimate := trainer.estimated_stepping_batches) < 0 else max(estimate, 1)
        if steps == math.inf and not has_other_limit(trainer):
            raise ValueError("The learning-rate schedule needs trainer.max_epochs, max_steps or max_time.")

        def rate(step: int) -> float:
            return _rate(max((step + 0.5) / steps, elapsed_fraction(trainer)))

        # Unlike OneCycleLR, this saves no step total, so a run can be resumed with more epochs.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _rate(done: float) -> float:
    if done < _WARM_UP:
        return done / _WARM_UP
    return (1 + math.cos(math.pi * min(1, (done - _WARM_UP) / (1 - _WARM_UP)))) / 2


def _loss(module: ImageClassifier, images: Tensor, labels: Tensor) -> Tensor:
    outputs = module(images)
    heads = outputs if isinstance(outputs, tuple) else (logits_of(outputs),)
    main, *auxiliary = (
        F.cross_entropy(logits, labels, label_smoothing=module.label_smoothing)
        for logits in heads
        if logits is not None
    )
    return main + _AUXILIARY_WEIGHT * sum(auxiliary)


@functools.cache
def _compiled_loss() -> Callable[[ImageClassifier, Tensor, Tensor], Tensor]:
    # Compiling a function, not the module, leaves the module plain to copy, save and export,
    # and spares validation a compilation of its own.
    return torch.compile(_loss, dynamic=False)
