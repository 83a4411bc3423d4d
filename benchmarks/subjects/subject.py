"""What every subject offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

Batch = Tensor | Mapping[str, Tensor]
Model = Callable[..., Any]


class Subject(ABC):
    """A trained model, its data and its metric. Each is read when it is first used.

    Args:
        dtype: of the model and the example. On a GPU, both are also channels_last.
        batch_size: of the example, in place of the subject's own.
        held_out: where a data set has no validation part, keep a part of its training data back to serve as one.
    """

    task: str  # what prune_kit should infer
    metric: str
    higher_is_better = True
    batch_size: int
    loader_batch_size: int
    simpler_name: str  # a format string for the argument of `simpler`
    collate: Callable[[list[Any]], Batch] | None = None

    def __init__(
        self,
        folder: Path,
        device: str | torch.device,
        *,
        dtype: torch.dtype = torch.float32,
        batch_size: int | None = None,
        held_out: bool = False,
    ) -> None:
        self.folder, self.device, self.dtype, self.held_out = folder, torch.device(device), dtype, held_out
        self.batch_size = batch_size or self.batch_size
        self.layout = torch.channels_last if self.device.type == "cuda" else torch.contiguous_format

    @abstractmethod
    def dense(self) -> nn.Module:
        """A new copy of the trained model."""

    @abstractmethod
    def samples(self) -> Sequence[Any]:
        """The data set to calibrate on, without labels."""

    @abstractmethod
    def measure(self, model: Model, split: str) -> dict[str, float]:
        """Figures by name, with `metric` among them."""

    @abstractmethod
    def simpler(self, amount: Any) -> nn.Module:
        """What a user could do by hand instead, such as a resize to that size, or keeping that many layers."""

    @cached_property
    def model(self) -> nn.Module:
        return self.dense().to(self.device, self.dtype, memory_format=self.layout).eval()

    @cached_property
    def example(self) -> Batch:
        """One batch to time, on the model's device."""
        return self.placed(next(iter(self.calibration(batch_size=self.batch_size))))

    @cached_property
    def _samples(self) -> Sequence[Any]:
        return self.samples()

    def calibration(self, samples: int | None = None, batch_size: int | None = None) -> DataLoader:
        """Shuffled batches on the CPU. `samples` picks that many at random, and the same ones each time."""
        data, generator = self._samples, torch.Generator().manual_seed(0)
        if samples:
            data = Subset(data, torch.randperm(len(data), generator=generator)[:samples].tolist())
        batch_size = batch_size or self.loader_batch_size
        return DataLoader(data, batch_size, shuffle=True, collate_fn=self.collate, generator=generator)

    def score(self, model: Model, split: str = "test") -> float:
        """The true metric. Tune on the split "validation", which is apart from both calibration and test."""
        return self.scores(model, split)[self.metric]

    @torch.no_grad()
    def scores(self, model: Model, split: str = "test") -> dict[str, float]:
        if split not in ("test", "validation"):
            raise ValueError(f'split must be "test" or "validation", not {split!r}.')
        return self.measure(model, split)

    def run(self, model: Model, batch: Batch) -> Any:
        batch = self.placed(batch)
        return model(**batch) if isinstance(batch, Mapping) else model(batch)

    def placed(self, batch: Batch) -> Batch:
        if isinstance(batch, Mapping):
            return {name: tensor.to(self.device) for name, tensor in batch.items()}
        return batch.to(self.device, self.dtype, memory_format=self.layout)

    def path(self, repository: str, inside: str = "") -> Path:
        """A file or folder in the checkout of a GitHub repository."""
        path = self.folder / repository.split("/")[1] / inside
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. Clone https://github.com/{repository} into {self.folder}.")
        return path

    def part(self, training: Sequence[Any], split: str, every: int) -> Sequence[Any]:
        """The split "train" or "validation" of training data. With `held_out`, one sample in `every` validates."""
        if self.held_out:
            return [sample for at, sample in enumerate(training) if (at % every == 0) == (split == "validation")]
        if split == "validation":
            raise ValueError(f"{type(self).__name__} has a validation split only when loaded with held_out=True.")
        return training
