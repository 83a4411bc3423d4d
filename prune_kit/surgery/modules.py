"""What stands in for a removed module, and the hooks. Pickled models name these, so they stay here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from prune_kit.compat.pytorch import own_parameters
from prune_kit.model.naming import named_modules, plain_name
from prune_kit.surgery.images import Size, holds_pixels, scaled_image, working_size
from prune_kit.surgery.record import is_record


class Removed(nn.Module):
    """Stands where a module was. Its `result` is its first tensor ("input"), a "copy" or "relu" of that, or "zeros".

    With `outputs`, it returns a tuple of that length, as the module did: the result, then Nones.
    """

    def __init__(self, original: nn.Module, result: str, outputs: int | None, keys: tuple[str, ...]) -> None:
        super().__init__()
        if result not in ("input", "copy", "relu", "zeros"):
            raise ValueError(f"A removed module can't return {result!r}.")
        # The code around a module often reads its settings, and asks whether it has a bias.
        settings = {name: value for name, value in vars(original).items() if isinstance(value, int | float | str)}
        vars(self).update(settings | dict.fromkeys(own_parameters(original)))
        self.result, self.outputs, self.dense_keys = result, outputs, keys

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = [value for value in (*args, *kwargs.values()) if isinstance(value, (Tensor, Proxy))]
        values = tensors[0]
        if self.result == "copy":
            values = values.clone()
        elif self.result != "input":
            values = values.relu() if self.result == "relu" else torch.zeros_like(values)
        return values if self.outputs is None else (values, *[None] * (self.outputs - 1))

    def extra_repr(self) -> str:
        return f"returns {self.result}"


class ResizeInput:
    """A forward pre-hook that scales the first batch of images among the arguments, unless it has the size `after`."""

    multiple = 1  # for those that were pickled without one

    def __init__(self, before: Size, after: Size, multiple: int = 1) -> None:
        self.before, self.after, self.multiple = before, after, multiple

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        for place, value in enumerate(values):
            if isinstance(value, Proxy) or (isinstance(value, Tensor) and holds_pixels(value)):
                values[place] = resized_input(value, self.before, self.after, self.multiple)
                break
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))


@torch.fx.wrap  # its sizes are known only when the traced graph runs
def resized_input(images: Any, before: Size, after: Size, multiple: int) -> Tensor:
    size = working_size(images.shape[2:], before, after, multiple)
    return images if size is None else scaled_image(images, size)


def keep_first_token(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. A residual sum then spreads the result over the other tokens, which nothing reads."""
    if not args:  # a call by keyword, which gives the same first token with more work
        return None
    if isinstance(module, nn.MultiheadAttention) and kwargs.get("attn_mask") is not None:  # a row for each query
        kwargs = kwargs | {"attn_mask": kwargs["attn_mask"][..., :1, :]}
    return (args[0][:, :1], *args[1:]), kwargs


def dense_keys(model: nn.Module) -> tuple[str, ...]:
    """The keys that the model's state_dict had before any module was removed."""
    removed = [(name, module) for name, module in named_modules(model).items() if isinstance(module, Removed)]
    gone = [f"{name}.{key}".removeprefix(".") for name, module in removed for key in module.dense_keys]
    return (*(plain_name(key) for key in model.state_dict() if not is_record(key)), *gone)
