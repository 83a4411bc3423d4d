"""DistilBERT on SST-2 (Socher et al.), from clairett/pytorch-sentiment-classification."""

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from benchmarks.subjects.subject import Model
from benchmarks.subjects.text import TextSubject

# Published figures are on the 872 sentences of dev.tsv, so those are our test set.
FILES = {"train": "train.tsv", "validation": "test.tsv", "test": "dev.tsv"}


class DistilBert(TextSubject):
    task, metric = "classification", "accuracy"
    name, layers = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert.transformer.layer"

    def dense(self) -> nn.Module:
        return self.pretrained(AutoModelForSequenceClassification)

    def read(self, split: str) -> tuple[list[str], list[int]]:
        path = self.path("clairett/pytorch-sentiment-classification", f"data/SST2/{FILES[split]}")
        rows = [line.split("\t") for line in path.read_text("utf-8").splitlines()]
        return [sentence for sentence, _ in rows], [int(label) for _, label in rows]

    def samples(self) -> list[str]:
        return self.read("train")[0]

    def measure(self, model: Model, split: str) -> dict[str, float]:
        sentences, labels = self.read(split)
        logits = torch.cat([self.run(model, batch)["logits"] for batch in self.batches(sentences)])
        return {"accuracy": 100 * float((logits.argmax(1).cpu() == torch.tensor(labels)).float().mean())}
