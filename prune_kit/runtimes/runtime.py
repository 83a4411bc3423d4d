"""Where a model will run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import torch
from torch import nn

from prune_kit.runtimes.backend import Backend
from prune_kit.runtimes.compiled import Compiled
from prune_kit.runtimes.cuda_graph import CudaGraph
from prune_kit.runtimes.eager import Eager
from prune_kit.runtimes.function import Function
from prune_kit.runtimes.onnx_runtime import OnnxRuntime

BACKENDS: dict[str, type[Backend]] = {
    "eager": Eager,
    "cuda_graph": CudaGraph,
    "compile": Compiled,
    "onnxruntime": OnnxRuntime,
}
DTYPES = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class Runtime:
    """Where the model will run, which need not be how it trains. Speed-ups are timed there, on a copy.

    Args:
        name: eager, cuda_graph, compile or onnxruntime. Or a function that takes `(model, *args, **kwargs)` and
            returns the seconds of one forward.
        device: By default the model's. ONNX Runtime runs on the CPU.
        dtype: Such as bfloat16. By default the model's. ONNX Runtime runs in float32.
        batch_size: By default the example's, whose samples are repeated or left out to make this many.
        threads: The CPU's threads. By default, as many as PyTorch uses.
        int8: Quantise each model, under ONNX Runtime.

    Raises:
        ValueError: If a setting is unknown, or the runtime can't have it.

    Example:
        >>> import prune_kit
        >>> gpu = prune_kit.Runtime("cuda_graph", dtype="bfloat16", batch_size=32)  # pass it as `runtime=gpu`
        >>> gpu.dtype
        'bfloat16'
    """

    name: str | Callable[..., float]
    _: KW_ONLY
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    batch_size: int | None = None
    threads: int | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.name) or (isinstance(self.name, str) and self.name in BACKENDS)):
            raise ValueError(f"runtime must be one of {', '.join(map(repr, BACKENDS))}; got {self.name!r}.")
        # Plain values, so that equal settings compare equal and a checkpoint can hold them.
        if self.device is not None:
            try:
                object.__setattr__(self, "device", str(torch.device(self.device)))
            except (RuntimeError, TypeError):
                raise ValueError(f"device must be one such as 'cpu' or 'cuda:0'; got {self.device!r}.") from None
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            if self.dtype not in DTYPES:
                hint = " For int8, set int8=True." * ("int8" in str(self.dtype))
                raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}; got {self.dtype!r}.{hint}")
        for name in ("batch_size", "threads"):
            if (count := getattr(self, name)) is not None:
                if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
                    raise ValueError(f"{name} must be a whole number, at least 1; got {count!r}.")
                object.__setattr__(self, name, int(count))
        if not isinstance(self.int8, bool):
            raise TypeError(f"int8 must be True or False; got {self.int8!r}.")
        if self.int8 and not self.kind.has_int8:
            names = " or ".join(repr(name) for name, kind in BACKENDS.items() if kind.has_int8)
            raise ValueError(f"int8 needs the runtime {names}; got {self.name!r}.")
        self.kind.check(self)

    @classmethod
    def of(cls, option: RuntimeOption) -> Runtime:
        """From any value of the option `runtime`. A config gives the arguments as a dict."""
        if isinstance(option, Runtime):
            return option
        return cls(**option) if isinstance(option, Mapping) else cls(option)

    @property
    def kind(self) -> type[Backend]:
        return Function if callable(self.name) else BACKENDS[self.name]

    def backend(self, model: nn.Module) -> Backend:
        """What builds, runs and times `model` and its cuts."""
        return self.kind(self, model)


RuntimeOption = Runtime | str | Callable[..., float] | Mapping[str, Any]
