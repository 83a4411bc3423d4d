"""A detector's logits as they leave its last layers, before top-k, thresholds and NMS drop most of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prune_kit.graph.call import op_name
from prune_kit.graph.picks import Picks, picks_rows
from prune_kit.graph.tape import Tape
from prune_kit.model.naming import named_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.tasks.evidence import is_layer, since_last_layers

_DECISIONS = {"sigmoid": "sigmoid", "softmax": "softmax", "topk": "sigmoid"}  # and how each reads its input


def scoring_layers(tape: Tape) -> set[str]:
    """The tensors of the layers that lead straight to an output or to a pick, such as a two-stage detector's RPN."""
    picked = [value for step in tape.steps if picks_rows(tape, step) for value in step.reads]
    return {
        name for step in since_last_layers(tape, [*tape.outputs, *picked]) if is_layer(step) for name in step.stored
    }


class RawScores(Picks):
    """Also follows each of those layers' results to the first op that takes them for logits."""

    def __init__(self, model: nn.Module, layers: Collection[str], leader: Picks | None) -> None:
        super().__init__(leader)
        self.found: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
        tensors = named_tensors(model)
        self._sources = WeakIdKeyDictionary({tensors[name]: name for name in sorted(layers) if name in tensors})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = next(filter(None, map(self._sources.get, tensors_in((args, kwargs), 3))), None)
        if source and op_name(func) == "detach":  # a two-stage detector cuts its proposals off from its own loss
            return args[0]
        if source and (kind := _DECISIONS.get(op_name(func))) and args:
            axis = (args[1] if len(args) > 1 else (kwargs or {}).get("dim", -1)) if kind == "softmax" else -1
            logits = args[0].movedim(-1 if axis is None else axis, -1)
            self.found[source].append((kind, logits.flatten(0, -2).clone() if logits.ndim > 1 else logits[:, None] + 0))
            source = None
        result = super().__torch_function__(func, types, args, kwargs)
        if source and not op_name(func).startswith("new_") and not op_name(func).endswith("_like"):
            self._sources.update({one: source for one in tensors_in(result, 2) if one.is_floating_point()})
        return result

    def forget_scores(self) -> None:
        """Only the picks are needed once the scores have been read."""
        self.found, self._sources = {}, WeakIdKeyDictionary()
