"""NVRTC, through NVIDIA's thin bindings, which PyTorch needs on Linux anyway."""

from collections.abc import Iterable
from typing import Any


def nearest_target(capability: int, supported: Iterable[int]) -> str:
    """Code for a generation's first GPU runs on its later ones, which code for an embedded GPU in between may not.

    For a generation that NVRTC doesn't know, the driver must finish PTX.
    """
    usable = [arch for arch in supported if arch == capability or (arch < capability and arch % 10 == 0)]
    nearest = max(usable, default=capability)
    return f"sm_{nearest}" if nearest // 10 == capability // 10 else f"compute_{nearest}"


def build(text: str, name: str, capability: int) -> bytes:
    """A cubin, or PTX, that a GPU of this compute capability (90 for 9.0) can load."""
    from cuda.bindings import nvrtc

    target = nearest_target(capability, _checked(nvrtc.nvrtcGetSupportedArchs()))
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), 0, [], []))

    def fetch(part: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, buffer))
        return bytes(buffer)

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise RuntimeError(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]
