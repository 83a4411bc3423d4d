"""Batches of sequences that are about equally long, so that training spends little of its work on padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from prune_kit.model.example import Example
from prune_kit.model.padding import Padding
from prune_kit.model.samples import mapped, pieces, rebatched

SORTED_TOGETHER = 32  # batches of the user's


def _only_mask(call: Example, model: nn.Module) -> Tensor | None:
    masks = Padding(call, model).masks
    return masks[0] if len(masks) == 1 else None


def padded_length(call: Example, model: nn.Module) -> int | None:
    """None unless the call has one padding mask."""
    return None if (mask := _only_mask(call, model)) is None else mask.shape[1]


def trimmed(call: Example, padded: int, length: int) -> Example:
    """The first `length` of the `padded` positions of each sequence."""
    return mapped(call, lambda tensor: tensor[:, :length] if tensor.shape[1:2] == (padded,) else tensor)


def true_lengths(call: Example, model: nn.Module) -> list[int] | None:
    """Each sequence's length, up to its last token. None unless the call has one padding mask."""
    if (mask := _only_mask(call, model)) is None:
        return None
    return (mask.shape[1] - mask.flip(1).int().argmax(1)).tolist()


def by_length(calls: Iterable[Example], model: nn.Module, size: int, generator: torch.Generator) -> Iterator[Example]:
    """The same samples in batches of `size`, each padded only as far as its longest sequence, in a random order."""
    calls = iter(calls)
    while window := list(islice(calls, SORTED_TOGETHER)):
        waiting, found = [], []
        for call in window:
            if (lengths := true_lengths(call, model)) and (padded := padded_length(call, model)):
                waiting += [(length, padded, one) for length, one in zip(lengths, pieces(call, 1))]
            else:
                found += pieces(call, size)
        waiting.sort(key=lambda sample: -sample[0])
        while waiting:
            # A sample can lose padding but not gain any, since only the tokenizer knows what to pad with.
            longest = waiting[0][0]
            places = list(islice((at for at, (_, padded, _) in enumerate(waiting) if padded >= longest), size))
            chosen = [waiting.pop(at) for at in reversed(places)]
            found += rebatched((trimmed(one, padded, longest) for _, padded, one in chosen), size)
        yield from (found[at] for at in torch.randperm(len(found), generator=generator).tolist())
