"""Op timings on disk: one file for each device, set of versions and settings."""

from __future__ import annotations

import hashlib
import json
import math
import os
import platform
import warnings
from pathlib import Path
from typing import Any

import torch

from prune_kit.storage.atomic import atomic_write

FORMAT = 1


class TimingCache:
    def __init__(self, device: torch.device) -> None:
        self._setting = _setting(device)
        digest = hashlib.sha256(json.dumps(self._setting).encode()).hexdigest()[:16]
        folder = Path(os.environ.get("PRUNE_KIT_CACHE") or "~/.cache/prune_kit").expanduser()
        self._path = folder / f"latency-{device.type}-{digest}.json"
        self.seconds = self._read()

    def _read(self) -> dict[str, float]:
        try:
            saved = json.loads(self._path.read_bytes())["seconds"].items()
        except (OSError, ValueError, LookupError, TypeError, AttributeError):  # missing or damaged: measure again
            return {}
        return {op: value for op, value in saved if isinstance(value, float) and 0 < value < math.inf}

    def save(self) -> None:
        """Write the timings, and keep those that another process has added meanwhile."""
        try:
            with atomic_write(self._path) as temporary:
                temporary.write_text(json.dumps({"setting": self._setting, "seconds": self._read() | self.seconds}))
        except OSError as error:
            warnings.warn(
                f"The timings can't be cached ({error}). Set PRUNE_KIT_CACHE to a writable folder.", stacklevel=1
            )


def _setting(device: torch.device) -> dict[str, Any]:
    setting = {
        "format": FORMAT,
        "torch": str(torch.__version__),
        "autocast": torch.is_autocast_enabled(device.type) and str(torch.get_autocast_dtype(device.type)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if device.type != "cuda":
        # Different machines often share a home folder, and PyTorch does not name the processor.
        host = [platform.node(), torch.backends.cpu.get_cpu_capability()]
        return setting | {"host": host, "threads": torch.get_num_threads(), "mkldnn": torch.backends.mkldnn.enabled}
    cudnn: Any = torch.backends.cudnn
    return setting | {
        "card": torch.cuda.get_device_name(device),
        "cudnn": [cudnn.version(), cudnn.enabled, cudnn.benchmark, cudnn.deterministic],
        "float32": [cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision],
    }
