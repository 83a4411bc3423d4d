"""What every runtime offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import nn

from prune_kit.model.copying import Model, device_of, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import rows_of, samples_in
from prune_kit.runtimes.timing import Clock, clock_of

if TYPE_CHECKING:
    from prune_kit.runtimes.runtime import Runtime


class Backend(ABC):
    """Builds, runs and times one model and its cuts, as `runtime` says. Use it inside `running`."""

    title: ClassVar[str]
    stance: ClassVar[Literal["default", "force_eager"]] = "force_eager"
    """Whether `torch.compile` takes effect, as `torch.compiler.set_stance` says it."""
    has_int8: ClassVar[bool] = False
    fuses: ClassVar[bool] = False
    """Whether it makes one pass over memory out of several ops."""
    builds_slowly: ClassVar[bool] = False
    is_steady: ClassVar[bool] = False
    """Whether a timing repeats to well under 1%."""
    is_rough: ClassVar[bool] = False
    """Whether its timings only guide a search that measures its results elsewhere."""
    waits_for_host: ClassVar[bool] = False
    """Whether a busy host slows every model down to the same time, however narrow it is."""
    runs_here: ClassVar[bool] = True
    """Whether the time of each op on this device says anything about it."""

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        self.runtime, self.device = runtime, device_of(model)
        self.dtype: torch.dtype | None = getattr(torch, str(runtime.dtype)) if runtime.dtype else None
        if runtime.device is not None:
            try:
                self.device = torch.empty(0, device=runtime.device).device  # with its index
            except (RuntimeError, AssertionError, ImportError) as error:
                raise ValueError(
                    f"The runtime's device {runtime.device!r} can't be used on this machine ({first_line(error)})."
                ) from error

    @classmethod  # noqa: B027
    def check(cls, runtime: Runtime) -> None:
        """Raise ValueError for settings that this runtime can't have."""

    def placed(self, model: Model) -> Model:
        """A scratch copy, on the runtime's device and in its dtype."""
        duplicate = scratch_copy(model)
        if device_of(duplicate) != self.device:
            duplicate.to(self.device)
        return duplicate.to(self.dtype) if self.dtype else duplicate

    def sized(self, example: Example) -> Example:
        """The example with the runtime's batch size. Samples are repeated or left out."""
        count, wanted = samples_in(example), self.runtime.batch_size
        return example if wanted is None or count in (0, wanted) else rows_of(example, torch.arange(wanted) % count)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaves the caller's threads and random numbers as they were."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # its tensors don't say when an op has written to them
            stack.enter_context(sandbox(self.device))
            stack.enter_context(torch.compiler.set_stance(self.stance))
            if self.dtype:
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.runtime.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.runtime.threads)
            yield

    @abstractmethod
    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
        """A function that runs the module once on those inputs."""

    def clock(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Clock:
        return clock_of(self.build(module, args, kwargs), self.device)

    def describe(self, example: Example) -> str:
        """The setting of a timing on `example`."""
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type.upper()
        parts = [f"{self.title} on {hardware}" if self.runs_here else self.title]
        parts += ["int8"] if self.runtime.int8 else [str(self.runtime.dtype)] * bool(self.runtime.dtype)
        if self.device.type == "cpu" and self.runs_here:
            threads = self.runtime.threads or torch.get_num_threads()
            parts.append(f"{threads} thread{'s' * (threads > 1)}")
        shapes = [tensor.shape for tensor in tensors_in((example.args, example.kwargs)) if tensor.ndim > 1]
        return ", ".join([*parts, *(f"input {'×'.join(map(str, shape))}" for shape in shapes[:1])])
