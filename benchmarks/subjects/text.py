"""What the text subjects share: a tokenizer, and deleting layers by hand."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

from benchmarks import hub
from benchmarks.subjects.subject import Batch, Subject


class TextSubject(Subject):
    name: str  # on the hub
    layers: str  # the path of the model's list of layers
    batch_size, loader_batch_size = 16, 32
    simpler_name = "layers kept: {}"

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(hub.source(self.name, self.folder))

    def pretrained(self, kind: Any) -> nn.Module:
        return kind.from_pretrained(hub.source(self.name, self.folder), dtype=torch.float32)

    def collate(self, sentences: Sequence[str]) -> Batch:
        """Padded to the longest sentence."""
        options = {"padding": True, "truncation": True, "max_length": 128, "return_token_type_ids": False}
        return dict(self.tokenizer(list(sentences), return_tensors="pt", **options))

    def batches(self, sentences: Sequence[str]) -> list[Batch]:
        starts = range(0, len(sentences), self.batch_size)
        return [self.collate(sentences[start : start + self.batch_size]) for start in starts]

    def simpler(self, amount: int | Sequence[int]) -> nn.Module:
        """Keep that many layers, evenly spaced from the first to the last, or the layers with those indices."""
        model = copy.deepcopy(self.model)
        layers = model.get_submodule(self.layers)
        kept = torch.linspace(0, len(layers) - 1, amount).round().long().tolist() if isinstance(amount, int) else amount
        model.set_submodule(self.layers, nn.ModuleList(layers[index] for index in kept))
        for index, layer in enumerate(model.get_submodule(self.layers)):
            for module in layer.modules():
                if hasattr(module, "layer_idx"):  # its place in the key-value cache
                    module.layer_idx = index
        model.get_submodule(self.layers.partition(".")[0]).config.num_hidden_layers = len(kept)
        return model
