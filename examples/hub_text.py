"""Shrink a pretrained text classifier on a file of one example a line, which needs no labels.

Usage: python examples/hub_text.py MODEL FILE, such as distilbert/distilbert-base-uncased-finetuned-sst-2-english a.txt.
"""

import sys

from transformers import AutoModelForSequenceClassification

import prune_kit
from prune_kit.recipes import TextFile

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, path = sys.argv[1:]
model = AutoModelForSequenceClassification.from_pretrained(name)
loader = TextFile(path=path, tokenizer=name).train_dataloader()

# A batch is the tokenizer's output. Its attention_mask keeps the padding out of the cut.
small = prune_kit.prune(model, next(iter(loader)), loader, keep_macs=0.5, dimensions="all")
prune_kit.save(small, "classifier.pt")
