"""What the image classifiers share."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from benchmarks.resized import Resized
from benchmarks.subjects.images import Normalised
from benchmarks.subjects.subject import Model, Subject


class ImageClassifier(Subject):
    task, metric = "classification", "top1"
    batch_size, loader_batch_size = 256, 64
    simpler_name = "resized to {}"

    @abstractmethod
    def labelled(self, split: str) -> tuple[Normalised, Tensor]: ...

    def measure(self, model: Model, split: str) -> dict[str, float]:
        images, labels = self.labelled(split)
        logits = torch.cat([self.run(model, batch) for batch in images.batches(self.loader_batch_size, self.device)])
        return {"top1": 100 * float((logits.argmax(1).cpu() == labels).float().mean())}

    def simpler(self, amount: int) -> nn.Module:
        """Resize to that side."""
        return Resized(self.model, amount).eval()
