"""A pretrained Hugging Face model of any task, to be pruned with no labels."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from prune_kit.model.example import Example
from prune_kit.model.padding import parameter_names
from prune_kit.recipes.hub import hub_card, hub_model, takes_text
from prune_kit.recipes.sentences import SentenceEncoder, pooling_of
from prune_kit.recipes.text import Tokenizer

_TEXT_SHAPE = (2, 32)


class HubModel(LightningModule):
    """A segmenter, detector, text classifier, embedding model or language model, with its own head. It is not trained.

    Args:
        arch: A Hugging Face model, by its hub name or its folder.
        image_shape: Channels, height and width. The command takes it from the data; otherwise the model's own.

    Raises:
        FileNotFoundError: If `arch` names no model.
        ValueError: If the model can't be loaded.

    Example:
        >>> from prune_kit.recipes import HubModel
        >>> HubModel(arch="my-bert").takes_text  # a folder from save_pretrained
        True
    """

    def __init__(self, *, arch: str, image_shape: tuple[int, int, int] | None = None) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.arch, self.image_shape, self.takes_text = arch, image_shape, takes_text(arch)
        pooling = pooling_of(arch) if self.takes_text else None
        own: Any = hub_model(arch, None, unused="pooler." if pooling else None)
        self.network: nn.Module = SentenceEncoder(own, pooling) if pooling else own
        config = getattr(own, "config", None)
        self._labels = dict(getattr(config, "id2label", None) or {})
        self._predicts_tokens = self.takes_text and own.get_output_embeddings() is not None
        if self.takes_text and not self._predicts_tokens and getattr(config, "pad_token_id", 0) is None:
            own.config.pad_token_id = self.tokenizer.pad_id  # a decoder's classifier finds the last token by it

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.arch)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def example(self, shape: Sequence[int] | None) -> Example:
        """A call of that shape, which needs no data."""
        if not self.takes_text:
            return Example((torch.randn(shape or (1, *(self.image_shape or hub_card(self.arch).image_shape))),))
        if len(shape := shape or _TEXT_SHAPE) != 2:
            raise ValueError(f"A text model's input_shape is [lines, tokens], such as [1,128]; got {list(shape)}.")
        # One line fills the shape, and any others are padded.
        batch = self.tokenizer(["one " * shape[1], *["one two"] * (shape[0] - 1)], shape[1], exactly=True)
        return Example((), {name: batch[name] for name in parameter_names(self.network) if name in batch})

    def class_names(self) -> Callable[[int], str | None]:
        """The name of each of the head's outputs. A language model's are its tokens."""
        return self.tokenizer.token if self._predicts_tokens else self._labels.get
