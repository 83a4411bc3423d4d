"""One pruning event on ResNet-50 (score, select, mask), from dense to the target, and the memory that masks take."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import torch
import torchvision
from torch import nn
from torch.nn.utils import prune

from benchmarks.catalogue import Row, compare, held_bytes, peak_bytes, wall_times
from benchmarks.peer import peer_pruner
from prune_kit import Pruner

NEEDS_GPU = True
OURS = "Pruner.step"
Event = tuple[Callable[[], object], Callable[[], object]]  # the event, and what makes the model dense again
BY_WEIGHT = {"granularity": "weight", "sparsity": 0.5, "scope": "global"}


def ours(dense: nn.Module, image: torch.Tensor | None, **options: object) -> Event:
    model = copy.deepcopy(dense)
    pruner = Pruner(model, image, **options)
    start = copy.deepcopy(pruner.state_dict())

    def reset() -> None:
        pruner.load_state_dict(start)
        model.load_state_dict(dense.state_dict())

    return partial(pruner.step, 1.0), reset


def hooks(dense: nn.Module, kinds: tuple[type, ...], method: Callable[[list[nn.Module]], object]) -> Event:
    model = copy.deepcopy(dense)
    layers = [module for module in model.modules() if isinstance(module, kinds)]

    def reset() -> None:
        for layer in filter(prune.is_pruned, layers):
            prune.remove(layer, "weight")
        model.load_state_dict(dense.state_dict())

    return partial(method, layers), reset


def ln_structured(layers: list[nn.Module]) -> None:
    for layer in layers:
        prune.ln_structured(layer, "weight", amount=0.3, n=1, dim=0)


def global_unstructured(layers: list[nn.Module]) -> None:
    prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=0.5)


def peer(dense: nn.Module, image: torch.Tensor) -> Event:
    state = SimpleNamespace()

    def reset() -> None:
        state.pruner = peer_pruner(copy.deepcopy(dense), image, 0.3, global_pruning=True)

    return lambda: state.pruner.step(), reset


def timed(problem: str, events: dict[str, Event], rounds: int, calls: int) -> list[Row]:
    steps, resets = ({name: event[part] for name, event in events.items()} for part in (0, 1))
    return compare(problem, wall_times(steps, rounds=rounds, calls=calls, resets=resets), ours=OURS)


def held_by_masks(dense: nn.Module, image: torch.Tensor, granularity: str) -> Row:
    model = copy.deepcopy(dense)
    before = held_bytes()
    pruner = Pruner(model, image, granularity=granularity, sparsity=0.5)
    held = []
    for event in range(1, 101):
        pruner.step(event / 100)
        if event in (1, 100):
            held.append(held_bytes() - before)
    pruner._engine.scorer.filter_sums = {}
    masks = held_bytes() - before
    return {
        "granularity": granularity,
        "mask_bytes": masks,
        "percent_of_model": 100 * masks / sum(parameter.nbytes for parameter in model.parameters()),
        "bytes_with_sums_after_1_event": held[0],
        "after_100": held[1],
    }


def run() -> Iterator[Row]:
    with torch.device("cuda"):
        dense, image = torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224)
        tenfold = nn.ModuleList(torchvision.models.resnet50() for _ in range(10))
    channels = {
        OURS: ours(dense, image, keep_macs=0.5),
        f"{OURS}, global": ours(dense, image, keep_macs=0.5, scope="global"),
        "ln_structured loop": hooks(dense, (nn.Conv2d,), ln_structured),
    }
    yield from timed("channels", channels, rounds=4, calls=4)
    yield from timed("channels, sliced", {OURS: channels[OURS], "Torch-Pruning": peer(dense, image)}, rounds=1, calls=2)
    weights = {
        OURS: ours(dense, None, **BY_WEIGHT),
        f"{OURS}, ten times the model": ours(tenfold, None, **BY_WEIGHT),
        "global_unstructured": hooks(dense, (nn.Conv2d, nn.Linear), global_unstructured),
    }
    yield from timed("weights, global", weights, rounds=3, calls=2)
    for name, (event, reset) in weights.items():
        reset()
        yield {"problem": "weights, global", "strategy": name, "peak_MB": peak_bytes(event) / 1e6}
    for granularity in ("channel", "kernel", "weight"):
        yield held_by_masks(dense, image, granularity)
