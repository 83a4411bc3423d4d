"""A sentence-transformers model is an encoder, with further files that say how its tokens become one vector."""

import json
import re
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.recipes.hub import find_hub_model, loading

_MODES = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean"}


class Pooling(NamedTuple):
    mode: str
    normalise: bool


def pooling_files(name: str) -> dict[str, Any]:
    """The contents of the model's pooling files, by name. Empty if it has none, or has steps that are not supported."""
    source, _ = find_hub_model(name)
    with loading(name):
        listed = _read(source, "modules.json") or []
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in listed}
        if steps.keys() - {"Normalize"} != {"Transformer", "Pooling"} or not re.fullmatch(r"\w+", steps["Pooling"]):
            return {}
        names = f"{steps['Pooling']}/config.json", "sentence_bert_config.json"
        return {"modules.json": listed} | {name: found for name in names if (found := _read(source, name))}


def pooling_of(name: str) -> Pooling | None:
    """The model's sentence pooling, or None if it has no supported one. It is then judged by each token's vector."""
    files = pooling_files(name)
    config: Any = next((contents for file, contents in files.items() if file.endswith("/config.json")), {})
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = _MODES.get(str(config.get("pooling_mode") or "+".join(modes)))
    return Pooling(mode, any(step["type"].endswith("Normalize") for step in files["modules.json"])) if mode else None


def _read(source: str, file: str) -> Any:
    from transformers.utils import cached_file

    try:
        path = cached_file(source, file)
    except OSError:  # most models have no such file
        return None
    if path is None:
        return None
    with open(path, "rb") as opened:
        return json.load(opened)


class SentenceEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.encoder, self.mode, self.normalise = encoder, pooling.mode, pooling.normalise

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        if self.mode == "cls":
            vectors = tokens[:, 0]
        else:
            weights = attention_mask[..., None].to(tokens.dtype)
            vectors = (tokens * weights).sum(1) / weights.sum(1).clamp_min(1)
        return {"sentence_embedding": F.normalize(vectors) if self.normalise else vectors}
