"""Running a LightningModule's training_step on a copy, where it can log nothing, train nothing and reach no rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from prune_kit.compat.collectives import alone
from prune_kit.compat.patching import replaced
from prune_kit.compat.pytorch import own_children
from prune_kit.model.copying import device_of, map_tensors, scratch_copy
from prune_kit.model.naming import named_modules
from prune_kit.model.nested import Array

_SILENCED = (
    *("log", "log_dict", "print", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
)


class Moment(NamedTuple):
    """The place in the run at which a dry step believes that it is."""

    epoch: int
    step: int
    batch_index: int


class _Inert:
    """Takes any call, item or `with`, and does nothing."""

    def _itself(self, *_: Any, **__: Any) -> _Inert:
        return self

    __call__ = __getattr__ = __getitem__ = __setitem__ = __enter__ = _itself

    def __exit__(self, *_: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _StandIn:
    """Answers for `real`, except with the attributes given."""

    def __init__(self, real: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _read_only(trainer: Trainer, moment: Moment) -> _StandIn:
    """The trainer, without what a step could write to."""
    inert = _Inert()
    loggers = [_StandIn(inert, log_dir=logger.log_dir, save_dir=logger.save_dir) for logger in trainer.loggers]
    optimizers = [
        _StandIn(
            inert,
            param_groups=[group | {"params": []} for group in optimizer.param_groups],
            step=lambda closure=None, **_: closure and closure(),
        )
        for optimizer in trainer.optimizers
    ]
    return _StandIn(
        trainer,
        current_epoch=moment.epoch,
        global_step=moment.step,
        logger=next(iter(loggers), None),
        loggers=loggers,
        optimizers=optimizers,
        schedulers=[_StandIn(config.scheduler, step=inert) for config in trainer.lr_scheduler_configs],
        save_checkpoint=inert,
    )


def copied(batch: Any) -> Any:
    """A step may write to its batch or pop from it, and a loader may reuse its buffers."""
    return map_tensors(lambda array: array.clone() if isinstance(array, Tensor) else array.copy(), batch, Array)


def transferred(trainer: Trainer, batch: Any) -> Any:
    """A batch after the user's transfer hooks, where a data module's take precedence."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    owner = data if is_overridden("on_before_batch_transfer", data) else trainer.lightning_module
    return trainer.strategy.batch_to_device(owner.on_before_batch_transfer(batch, 0))


@contextmanager
def _detached(copy: nn.Module, trainer: Trainer, moment: Moment, losses: list[Any]) -> Iterator[None]:
    """Let a copy read the trainer. What it passes to manual_backward goes to `losses`."""
    stand_in: Any = _read_only(trainer, moment)

    def one_or_all(items: list[Any]) -> Any:
        return lambda *_, **__: items[0] if len(items) == 1 else items or None

    with ExitStack() as stack:
        for module in copy.modules():
            if isinstance(module, LightningModule):
                module.trainer = stand_in
                stack.callback(setattr, module, "trainer", None)
                stubs = replaced(
                    module,
                    optimizers=one_or_all(stand_in.optimizers),
                    lr_schedulers=one_or_all(stand_in.schedulers),
                    manual_backward=lambda loss, *_, **__: losses.append(loss),
                    **dict.fromkeys(_SILENCED, _Inert()),
                )
                stack.enter_context(stubs)
        yield


def _training_step(copy: Any, trainer: Trainer, moment: Moment, batch: Any) -> list[Any]:
    """The step's result, and its losses under manual optimisation."""
    losses: list[Any] = []
    takes_index = is_param_in_hook_signature(copy.training_step, "batch_idx", min_args=2)
    with _detached(copy, trainer, moment, losses), alone():
        return [copy.training_step(copied(batch), *[moment.batch_index] * takes_index), *losses]


class Step:
    """`Example.call` for the training_step around a copy of the submodule called `network`, at each moment.

    The result of the submodule called `last` is returned too, so that it counts as an output and keeps its width.
    """

    def __init__(self, trainer: Trainer, network: str, moments: Sequence[Moment], last: str | None = None) -> None:
        self._moments = moments
        self._trainer, self._module, self._network, self._last = trainer, trainer.lightning_module, network, last

    def __call__(self, model: nn.Module, batch: Any) -> list[Any]:
        whole = model
        if self._network:
            inside = named_modules(self._module)[self._network]
            whole = scratch_copy(self._module, {id(inside): (placeholder := nn.Identity())})
            whole.to(device_of(model), next(model.parameters()).dtype)
            for parent in list(whole.modules()):
                children = own_children(parent)
                children.update({name: model for name, child in children.items() if child is placeholder})
        outputs: list[Any] = []
        with ExitStack() as hooks:
            if self._last is not None:
                last = named_modules(whole)[self._last]
                hooks.enter_context(last.register_forward_hook(lambda _, __, output: outputs.append(output)))
            results = [_training_step(whole, self._trainer, moment, batch) for moment in self._moments]
        return [value for result in results for value in result] + outputs
