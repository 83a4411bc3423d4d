"""Models by their names on the Hugging Face hub. A folder of that name in the data folder is used first."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor


def source(name: str, folder: Path | None) -> str:
    """What to pass to `from_pretrained`."""
    return str(folder / name) if folder and (folder / name).is_dir() else name


def weights(name: str, folder: Path | None) -> dict[str, Tensor]:
    found = source(name, folder)
    return load_file(hf_hub_download(name, "model.safetensors") if found == name else Path(found, "model.safetensors"))
