"""MiniLM's sentence embeddings on STS-B (Cer et al.), from PhilipMay/stsb-multi-mt."""

import csv

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor, nn
from transformers import AutoModel

from benchmarks.subjects.subject import Model
from benchmarks.subjects.text import TextSubject

FILES = {"train": "stsb-en-train.csv", "validation": "stsb-en-dev.csv", "test": "stsb-en-test.csv"}


class MeanPooled(nn.Module):
    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].to(states.dtype)
        return (states * mask).sum(1) / mask.sum(1)


class MiniLM(TextSubject):
    task, metric = "embedding", "spearman"
    name, layers = "sentence-transformers/all-MiniLM-L6-v2", "bert.encoder.layer"

    def dense(self) -> nn.Module:
        return MeanPooled(self.pretrained(AutoModel))

    def read(self, split: str) -> list[list[str]]:
        """Rows of two sentences and their similarity."""
        with self.path("PhilipMay/stsb-multi-mt", f"data/{FILES[split]}").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    def samples(self) -> list[str]:
        """Some training sentences are also in a test or validation pair, and those are left out."""
        train, validation, test = ({text for row in self.read(split) for text in row[:2]} for split in FILES)
        return sorted(train - validation - test)

    def measure(self, model: Model, split: str) -> dict[str, float]:
        *sides, similarities = zip(*self.read(split))
        first, second = (torch.cat([self.run(model, batch) for batch in self.batches(side)]).float() for side in sides)
        cosines = F.cosine_similarity(first, second).tolist()
        return {"spearman": 100 * float(spearmanr(cosines, list(map(float, similarities))).statistic)}
