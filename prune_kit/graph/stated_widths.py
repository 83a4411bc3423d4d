"""Ties the widths that a backbone states, such as `num_features`, to the activations that they describe."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from prune_kit.compat.patching import wrapped
from prune_kit.compat.timm import FEATURE_INFO, FEATURE_WIDTHS, HIDDEN_WIDTHS, feature_levels
from prune_kit.graph.channels import Channels
from prune_kit.graph.numbers import Source


@contextmanager
def watching_stated_widths(model: nn.Module, channels: Channels) -> Iterator[None]:
    """Fills `channels.stated` while the model runs."""

    def note(sources: list[Source], value: Any) -> None:
        labels = channels.labels(value) if isinstance(value, Tensor) else {}
        for source in sources:
            for ids in labels.values():
                if len(ids) == source.value:
                    channels.stated[source] = ids

    def note_result(sources: list[Source], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(sources, result := method(*args, **kwargs))
        return result

    def note_output(sources: list[Source], _module: nn.Module, _args: Any, output: Any) -> None:
        note(sources, output)

    def note_input(sources: list[Source], _module: nn.Module, args: Any) -> None:
        note(sources, args[0] if args else None)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            for place, level in enumerate(feature_levels(module)):
                if _takes_hooks(part := _submodule(module, level["module"])):
                    source = Source(name, FEATURE_INFO, place, int(level["num_chs"]))
                    hooks.enter_context(part.register_forward_hook(partial(note_output, [source])))
            if not (hasattr(type(module), "forward_features") and hasattr(type(module), "get_classifier")):
                continue
            features, hidden, classifier = _stated_by(name, module)
            hooks.enter_context(wrapped(module, "forward_features", partial(note_result, features)))
            if classifier is not None:
                hooks.enter_context(classifier.register_forward_pre_hook(partial(note_input, hidden)))
        yield


def _takes_hooks(module: Any) -> TypeGuard[nn.Module]:
    return isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)


def _submodule(module: nn.Module, name: str) -> nn.Module | None:
    """Find a submodule, also under the flattened name that a timm feature extractor gives it, such as `layers_0`."""
    for spelling in (name, name.replace(".", "_", 1)):
        with suppress(AttributeError):
            return module.get_submodule(spelling)
    return None


def _stated_by(name: str, backbone: Any) -> tuple[list[Source], list[Source], nn.Module | None]:
    """The numbers that may describe the features, those that may describe the classifier's input, and that layer."""
    classifier = None
    with suppress(AttributeError, TypeError, NotImplementedError):  # the head is gone, or the method is not timm's
        classifier = backbone.get_classifier()
    if not _takes_hooks(classifier):
        classifier = None
    features, hidden = [], []
    for owner, module in backbone.named_modules(prefix=name):
        if module is backbone or (module is not classifier and classifier in module.modules()):
            for attribute in (*FEATURE_WIDTHS, *HIDDEN_WIDTHS):
                if isinstance(value := vars(module).get(attribute), int):
                    source = Source(owner, attribute, None, int(value))
                    features.append(source)
                    # Where both have one width, the later note holds. A head's `num_features` is its hidden width.
                    if attribute in HIDDEN_WIDTHS or (attribute == "num_features" and module is not backbone):
                        hidden.append(source)
    return features, hidden, classifier
