"""Tiny Hugging Face models with random weights, and inputs for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = SIZES | {"vocab_size": 30, "initializer_range": 0.2}
IMAGES = SIZES | {"image_size": 64, "patch_size": 8}


def build(name, fields, **arguments):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**fields), **arguments).eval()


def bert(**fields):
    return build("BertForSequenceClassification", TEXT | fields)


def texts(batches=4):
    return [{"input_ids": torch.randint(3, 30, (8, 10))} for _ in range(batches)]


def images(batches=4):
    return [{"pixel_values": torch.randn(4, 3, 64, 64)} for _ in range(batches)]
