"""Name the install command when an optional dependency is missing."""

from importlib.util import find_spec

_MODULES = {
    "cli": ("jsonargparse", "docstring_parser", "typeshed_client", "torchvision"),
    "demo": ("sklearn",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "huggingface": ("transformers",),
    "timm": ("timm",),
    "safetensors": ("safetensors",),
    "plot": ("matplotlib",),
}


def require(extra: str, purpose: str) -> None:
    """Raise ModuleNotFoundError unless everything in `extra` is installed."""
    missing = [name for name in _MODULES[extra] if find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(f'{purpose} needs {", ".join(missing)}. Run: pip install "prune-kit[{extra}]"')
