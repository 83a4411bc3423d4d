"""A module that works at a lower resolution, and answers at its caller's. Pickled models name these."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.fx import Proxy

from prune_kit.model.naming import named_modules
from prune_kit.surgery.images import largest_image, with_images_scaled, working_size
from prune_kit.surgery.low_resolution import LowResolution, pooled_alike
from prune_kit.surgery.outputs import restored
from prune_kit.surgery.wrapping import InnerHook, Wrapper, unwrap, wrap, wrapper_of

Settings = Mapping[str, Any]


class Scaling(Wrapper):
    """`parts` has the fields of a `ResizeAround` edit, of a `LimitUpsampling` edit or of both, by those names.

    One wrapper serves both, so that the outputs are enlarged only once.
    """

    def __init__(self, parts: Mapping[str, Settings]) -> None:
        self.parts = dict(parts)

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (image := largest_image((args, kwargs))) is None:
            if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):
                raise RuntimeError(
                    f"torch.fx can't trace this {type(module).__name__}, which prune_kit has scaled. Use torch.export."
                )
            return self.inside(forward, *args, **kwargs)
        given = used = image.shape[2], image.shape[3]
        resize = self.parts.get("ResizeAround")
        smaller = working_size(given, resize["before"], resize["after"], resize["multiple"]) if resize else None
        if smaller is not None:
            used = smaller
            args, kwargs = with_images_scaled((args, kwargs), image, used)
        largest = None
        if limit := self.parts.get("LimitUpsampling"):
            up, down = limit["scale"]
            largest = (used[0] * up + down - 1) // down, (used[1] * up + down - 1) // down
            with LowResolution(*largest):
                output = self.inside(forward, *args, **kwargs)
        else:
            output = self.inside(forward, *args, **kwargs)
        key = "training_outputs" if module.training else "outputs"
        return restored(output, [rule for part in (resize, limit) if part for rule in part[key]], given, used, largest)


class Guard(InnerHook):
    """Stops a call that has gone around the scaling, and would give another result."""

    def __init__(self, wrapper: Wrapper, owner: str) -> None:
        super().__init__(wrapper)
        self.owner = owner

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not self.wrapper.is_running:
            raise RuntimeError(
                f"This layer was reached without the forward of its {self.owner}, in which prune_kit lowers the "
                f"resolution, so the result would be wrong. Call the {self.owner} itself, and trace it with "
                "torch.export rather than torch.fx. Or prune without the dimensions 'resolution' and 'upsampling'."
            )


class PoolSkips(InnerHook):
    """For a stage that pads or crops by the size of its skip connection, and so must get that pooled already."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = pooled_alike([*args, *kwargs.values()])
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))


def scaling_parts(module: nn.Module) -> dict[str, Settings]:
    return dict(scaling.parts) if (scaling := wrapper_of(module, Scaling)) else {}


def set_scaling(module: nn.Module, parts: Mapping[str, Settings]) -> None:
    if not parts:
        unwrap(module, Scaling)
        return
    wrap(module, scaling := Scaling(parts))
    modules = named_modules(module)
    for name in sorted({part["guarded"] for part in parts.values()} & modules.keys() - {""}):
        modules[name].register_forward_pre_hook(Guard(scaling, type(module).__name__))
    for name in parts.get("LimitUpsampling", {}).get("pooled", ()):
        if name in modules:  # it may lie in a block that is removed
            modules[name].register_forward_pre_hook(PoolSkips(scaling), with_kwargs=True)
