"""distilgpt2 on WikiText-2 (Merity et al.), from pytorch/examples."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.subjects.subject import Batch, Model
from benchmarks.subjects.text import TextSubject

TOKENS, SCORED_WINDOWS = 128, 40
HELD_OUT_WINDOWS = 200
# The layers to keep by hand. Of those tried, these did best on the validation split.
BEST_LAYERS = {5: [0, 2, 3, 4, 5], 3: [0, 3, 5]}


class DistilGPT2(TextSubject):
    """Calibration is on the validation part without its end, which is our split "validation"."""

    task, metric, higher_is_better = "tokens", "perplexity", False
    name, layers = "distilbert/distilgpt2", "transformer.h"
    batch_size = loader_batch_size = 4

    def dense(self) -> nn.Module:
        return self.pretrained(AutoModelForCausalLM)

    def windows(self, file: str) -> Tensor:
        text = self.path("pytorch/examples", f"word_language_model/data/wikitext-2/{file}").read_text("utf-8")
        return torch.tensor(self.tokenizer(text, verbose=False)["input_ids"]).unfold(0, TOKENS, TOKENS)

    def samples(self) -> Tensor:
        return self.windows("valid.txt")[:-HELD_OUT_WINDOWS]

    def collate(self, windows: Sequence[Tensor]) -> Batch:
        return {"input_ids": torch.stack(list(windows))}

    def simpler(self, amount: int | Sequence[int]) -> nn.Module:
        return super().simpler(BEST_LAYERS.get(amount, amount) if isinstance(amount, int) else amount)

    def measure(self, model: Model, split: str) -> dict[str, float]:
        windows = self.windows("test.txt") if split == "test" else self.windows("valid.txt")[-HELD_OUT_WINDOWS:]
        windows = windows[:: len(windows) // SCORED_WINDOWS][:SCORED_WINDOWS]  # the first ones would cover few topics
        total = 0.0
        for ids in windows.to(self.device).split(self.batch_size):
            logits = self.run(model, {"input_ids": ids})["logits"][:, :-1]
            total += float(F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="sum"))
        return {"perplexity": math.exp(total / windows[:, 1:].numel())}
