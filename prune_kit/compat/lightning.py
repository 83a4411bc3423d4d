"""Where Lightning and DDP have no hook. tests/compat/test_lightning.py checks each patch and name."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from prune_kit.compat.patching import replaced, wrapped

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from torch.optim.lr_scheduler import ReduceLROnPlateau

Patch = AbstractContextManager[None]
_HOOK_KEY = -1


def early_stopping_held(stopping: EarlyStopping, held: Callable[[], bool]) -> Patch:
    """Pause EarlyStopping. Resetting its scores is not enough, since its thresholds would still end the run."""
    return wrapped(stopping, "_should_skip_check", lambda skips, trainer: skips(trainer) or held())


def early_stopping_overruled(stopping: EarlyStopping, overrules: Callable[[bool], bool]) -> Patch:
    """`overrules` hears whether the run should stop. Where it returns True, the run goes on."""

    def verdict(original: Callable[[Tensor], tuple[bool, str | None]], score: Tensor) -> tuple[bool, str | None]:
        earlier = stopping.stopping_reason
        stops, reason = original(score)
        if overrules(stops) and stops:
            stopping.stopping_reason = earlier
            return False, None
        return stops, reason

    return wrapped(stopping, "_evaluate_stopping_criteria", verdict)


def restart_plateau(scheduler: ReduceLROnPlateau) -> None:
    """Forget its best score, its patience and its cooldown. It has no public method for that."""
    scheduler._reset()


def may_overwrite(saver: ModelCheckpoint) -> bool:
    """Whether it ever writes without looking if the name is taken. After an exception, it never looks."""
    return not saver._enable_version_counter or saver.save_on_exception


def before_loading_weights(trainer: Trainer, prepare: Callable[[dict[str, Any]], None]) -> Patch:
    """Callbacks see a checkpoint only after its weights are loaded, too late to change the module's shapes."""

    def load(original: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        prepare(checkpoint)
        original(checkpoint, *args, **kwargs)

    return wrapped(trainer.strategy, "load_model_state_dict", load)


def before_saving_shards(strategy: Any, complete: Callable[[dict[str, Any]], None]) -> None:
    """ModelParallelStrategy writes past its CheckpointIO plugin.

    This patch alone outlasts the run, on that one strategy object. `save_checkpoint(weights_only=True)` after the fit
    reaches no callback and no plugin, and shards keep no state_dict metadata. The only other way in is the module's
    `on_save_checkpoint`, which is the user's. Undone, that file would load at full size, in silence.
    """

    def save(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        complete(checkpoint)
        type(strategy).save_checkpoint(strategy, checkpoint, *args, **kwargs)

    strategy.save_checkpoint = save


def loss_changed(trainer: Trainer, change: Callable[[Any], Any]) -> Patch:
    """`on_before_backward` can read the loss, but not replace it."""
    return wrapped(
        trainer.strategy, "backward", lambda backward, loss, *args, **kwargs: backward(change(loss), *args, **kwargs)
    )


def around(trainer: Trainer, method: str, context: Callable[[], AbstractContextManager[Any]]) -> Patch:
    """Run a method of the strategy within a context. The nearest hooks enclose other callbacks' code too."""

    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return wrapped(trainer.strategy, method, run)


def forward_hooks(module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> Patch:
    """`before` comes first and gets keywords. Registering gives a new key each time, which recompiles the module."""
    return replaced(
        module,
        _forward_pre_hooks=OrderedDict({_HOOK_KEY: before, **module._forward_pre_hooks}),
        _forward_pre_hooks_with_kwargs=OrderedDict({_HOOK_KEY: True, **module._forward_pre_hooks_with_kwargs}),
        _forward_hooks=OrderedDict({**module._forward_hooks, _HOOK_KEY: after}),
    )


def read_ahead(trainer: Trainer, count: int, keep: Callable[[Any], Any]) -> list[Any]:
    """Up to `count` of this epoch's next batches, which training still gets. `keep` copies a batch as it comes."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetched = [] if fetcher.length is not None else fetcher.batches  # a loader with no length is prefetched
    fetched[:] = [(keep(batch), *place) for batch, *place in fetched]
    rest = iter(partial(next, fetcher.iterator), None)  # `iter` on the loader itself would start its epoch over
    ahead = [(keep(batch), *place) for batch, *place in islice(rest, max(count - len(fetched), 0))]
    fetcher.iterator = chain(iter(ahead), rest)
    return [batch for batch, *_ in (fetched + ahead)[:count]]


def release_gradients(replicated: nn.parallel.DistributedDataParallel) -> None:
    """A discarded wrapper would go on reducing gradients until it is collected."""
    replicated._remove_autograd_hooks()


def spawns(trainer: Trainer) -> bool:
    """Whether the ranks are children that hand their weights back to this process."""
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def attach(trainer: Trainer, module: Any, data: Any) -> None:
    """Connect a module and its data as `fit` does before any hook runs, so that the strategy can transfer batches."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)
