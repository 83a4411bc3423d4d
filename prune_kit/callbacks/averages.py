"""Finds the running averages of the weights (EMA, SWA), which must be masked and cut along with the model."""

from __future__ import annotations

from collections.abc import Iterator

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from prune_kit.model.naming import named_modules, named_tensors


def averages(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    """Each copy that a callback holds, or that an AveragedModel does, and the name of the module that it follows."""
    module = trainer.lightning_module
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]  # type: ignore[attr-defined]
    modules = named_modules(module)
    copies = [value.module for value in (*held, *modules.values()) if isinstance(value, AveragedModel)]
    copies += [value for value in held if type(value) is type(module) and value is not module]
    for copy in dict.fromkeys(copies):
        names = named_tensors(copy).keys()
        kind = type(named_modules(copy)[""])
        for name, original in modules.items():
            if type(original) is kind and original not in copies and named_tensors(original).keys() == names:
                yield name, copy
                break


def renamed(name: str, network: str, followed: str) -> str | None:
    """What a tensor or module of the network is called within an average of the module `followed`."""
    full, prefix = f"{network}.{name}".strip("."), f"{followed}.".lstrip(".")
    return (full + ".").removeprefix(prefix).removesuffix(".") if (full + ".").startswith(prefix) else None


def averaged_tensors(trainer: Trainer, network: str, names: list[str]) -> Iterator[dict[str, Tensor]]:
    """For each average, its counterparts of the network's tensors."""
    for followed, copy in averages(trainer):
        tensors = named_tensors(copy)
        yield {name: tensors[own] for name in names if (own := renamed(name, network, followed)) is not None}
