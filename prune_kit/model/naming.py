"""Names of modules and tensors that stay the same whether or not parts of the model are compiled."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from prune_kit.compat.pytorch import own_buffers, own_parameters

Pattern = str | type[nn.Module]


def plain_name(name: str) -> str:
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by plain name. The module inside a compiled wrapper replaces that wrapper."""
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def tensor_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Where each parameter and buffer is held. A tied tensor has several slots."""
    return {
        f"{prefix}.{attribute}".removeprefix("."): (module, attribute)
        for prefix, module in named_modules(model).items()
        for attribute, tensor in (*own_parameters(module).items(), *own_buffers(module).items())
        if tensor is not None
    }


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: getattr(*slot) for name, slot in tensor_slots(model).items()}


def nearest(word: str, known: Iterable[str]) -> str:
    return ", ".join(map(repr, difflib.get_close_matches(word, list(known), n=3, cutoff=0)))


def tensors_matching(model: nn.Module, pattern: Pattern, option: str) -> set[str]:
    """All names of the tensors inside the modules, or of the tensors themselves, that a glob or a type picks."""
    modules, tensors = named_modules(model), named_tensors(model)
    if isinstance(pattern, str):
        glob = plain_name(pattern)
        matched = [module for name, module in modules.items() if fnmatchcase(name, glob)]
        picked = {id(tensor) for name, tensor in tensors.items() if fnmatchcase(name, glob)}
        word, known = pattern, set(modules) - {""}
    else:
        matched, picked = [module for module in modules.values() if isinstance(module, pattern)], set()
        word, known = pattern.__name__, {type(module).__name__ for module in modules.values()}
    if not matched and not picked:
        raise ValueError(f"{option}: {word!r} matches nothing in the model. Nearest: {nearest(word, sorted(known))}.")
    picked.update(id(tensor) for module in matched for tensor in (*module.parameters(), *module.buffers()))
    return {name for name, tensor in tensors.items() if id(tensor) in picked}


def is_within(name: str, modules: Collection[str]) -> bool:
    return any(module in ("", name) or name.startswith(module + ".") for module in modules)


def layer_name(tensor: str) -> str:
    """A weight goes by the name of its module."""
    return re.sub(r"\.(weight|weight_v|parametrizations\.weight\.original1)$", "", tensor)


def relative_name(name: str, parent: str) -> str | None:
    """What a module or tensor is called within the module `parent`, or None if it lies elsewhere."""
    return name.removeprefix(parent).removeprefix(".") if is_within(name, [parent]) else None
