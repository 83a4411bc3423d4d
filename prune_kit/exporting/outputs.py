"""Which of a model's outputs a file gives, and under which names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prune_kit.compat.pytorch import tree_flatten, tree_unflatten
from prune_kit.model.copying import map_tensors
from prune_kit.model.naming import is_within
from prune_kit.tasks.answer import WHOLE, named_outputs

OutputsOption = str | Sequence[str] | Mapping[Any, str] | None
_PLAIN = (Tensor, int, float, str, torch.SymInt, type(None))


class Outputs:
    """`names` has the file's name for each output that it gives, by the name that the option `task` uses."""

    def __init__(self, output: Any, option: OutputsOption = None) -> None:
        if not (known := list(named_outputs(output))):
            raise ValueError(f"The model's output, a {type(output).__name__}, holds no tensor.")
        self._is_given, self.names = option is not None, _names(known, option)
        if len(set(self.names.values())) < len(self.names):
            raise ValueError(f"outputs gives two outputs the same name: {list(self.names.values())}.")
        self._form = self.kept(output) if len(self.names) < len(known) else _without_caches(output)

    def tensors(self, output: Any) -> list[Tensor]:
        named = named_outputs(output)
        return [named[name] for name in self.names]

    def kept(self, output: Any) -> Any:
        """What a task reads: the model's output, or a dict of the part that was picked."""
        is_whole = named_outputs(output).keys() == self.names.keys()
        return output if is_whole else dict(zip(self.names, self.tensors(output)))

    def restored(self, tensors: Sequence[Tensor]) -> Any:
        """A file's flat list, in the form that `kept` gives."""
        by_id = dict(zip(map(id, self.tensors(self._form)), tensors))
        return map_tensors(lambda tensor: by_id.get(id(tensor), tensor), self._form)

    def for_program(self, output: Any) -> Any:
        """The model's own form where torch.export knows its containers, and else a dict."""
        has_opaque_part = any(named_outputs(leaf) for leaf in tree_flatten(output)[0] if not isinstance(leaf, _PLAIN))
        if self._is_given or has_opaque_part:
            return dict(zip(self.names.values(), self.tensors(output)))
        return _without_caches(output)


def _without_caches(output: Any) -> Any:
    """An object that holds no output, such as a language model's key-value cache, becomes None."""
    leaves, structure = tree_flatten(output)
    return tree_unflatten([one if isinstance(one, _PLAIN) or named_outputs(one) else None for one in leaves], structure)


def _names(known: list[str], option: OutputsOption) -> dict[str, str]:
    if option is None:
        return {name: _default(name) for name in known}
    given = [option] if isinstance(option, str) else option
    wanted = (
        list(given.values() if isinstance(given, Mapping) else given) if isinstance(given, Mapping | Sequence) else []
    )
    if not (wanted and all(isinstance(name, str) and name for name in wanted)):
        raise TypeError(f"outputs must be a list of names, or a dict from an output to its new name; got {option!r}.")
    keys = list(map(str, given))
    if unknown := [key for key in keys if not any(is_within(name, [key]) for name in known)]:
        is_nameless = all(name == WHOLE or name.isdigit() for name in known)
        if is_nameless and len(keys) == len(known) and not isinstance(given, Mapping):
            return dict(zip(known, keys))
        raise ValueError(
            f"outputs names {unknown[0]!r}, and the model's outputs are {known}. "
            f"To rename one, give a dict such as {{{known[0]!r}: {unknown[0]!r}}}."
        )
    return {
        name: new + name.removeprefix(key) if isinstance(given, Mapping) else _default(name)
        for key, new in zip(keys, wanted)
        for name in known
        if is_within(name, [key])
    }


def _default(name: str) -> str:
    return f"{WHOLE}_{name}" if name[0].isdigit() else name
