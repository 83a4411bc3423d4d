"""The metric that a command shows: the module's own from validation where the labels fit it, or else the task's."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torchmetrics import Metric

from prune_kit.cli.counting import SampleCounter, describe_samples
from prune_kit.cli.feeding import new_trainer, spread_loaders
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.origins import is_image_folder
from prune_kit.compat.patching import wrapped
from prune_kit.model.copying import scratch_copy
from prune_kit.model.naming import nearest
from prune_kit.recipes.classifier import Scored, classes_scored
from prune_kit.recipes.data import ImageData
from prune_kit.tasks.inference import TaskOption
from prune_kit.tasks.objective import Objective


class Score(NamedTuple):
    metric: str
    value: float
    samples: int
    kind: str = "validation"

    @property
    def basis(self) -> str:
        return f"{self.metric} is from {describe_samples(self.samples, self.kind)}"


class Validation:
    """Scores networks in the place of the loaded one, on `batches` of the validation data or on all of it."""

    def __init__(self, loaded: LoadedModel, batches: int | None, task: TaskOption) -> None:
        self._loaded, self._batches, self._task = loaded, batches, task
        self.rising: dict[str, bool | None] = {}
        """Whether higher is better, as each logged torchmetrics object says."""

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no validation metric, or None if there is one."""
        loaded = self._loaded
        if not loaded.has_loader("val_dataloader"):
            return "there is no validation data with labels"
        if isinstance(loaded.whole, LightningModule) and not is_overridden("validation_step", loaded.whole):
            return "the model has no validation_step"
        if (mismatch := self._label_mismatch()) and isinstance(loaded.data, ImageData):
            warnings.warn(f"The labels are not used, since {mismatch}.", stacklevel=1)
            if (spec := loaded.specs["data"]) and is_image_folder(spec):
                spec["init_args"]["classes"] = []  # or the saved file would record them as the model's classes
        return "--val_batches 0 leaves validation out" if self._batches == 0 else mismatch

    def _label_mismatch(self) -> str | None:
        """Why the labels don't fit the model, or None. A user's module is trusted to fit the user's own data."""
        loaded, whole = self._loaded, self._loaded.whole
        named = loaded.data.num_classes if isinstance(loaded.data, ImageData) and not loaded.is_paired else None
        if isinstance(whole, LightningModule) and not isinstance(whole, Scored):
            if not named or loaded.network is not whole:
                return None
            copy, calls = scratch_copy(whole), [loaded.example]
            objective = Objective(copy, calls, self._task)
            given = objective.classes_given(objective.observed(calls[0]).run(copy))
            outputs = named if given is None else max(len(given), 2)
        else:
            if self._task not in (None, "classification") and isinstance(self._task, str):
                return f"they are classes, and the task is {self._task}"
            outputs = classes_scored(scratch_copy(whole), next(loaded.feed.batches("val"), None))
            if not outputs:
                return "the model gives no score for each of the validation data's classes"
        if named and named != outputs:
            return f"the model has {outputs} classes with no names, and the data has {named}"
        return None

    def score(self, network: nn.Module, metric: str | None, batches: int | None = None) -> Score:
        """`metric`, or the first that validation logs. A plain network logs its top-1 accuracy."""
        loaded, counter = self._loaded, SampleCounter()
        whole, limit = loaded.whole_with(network), batches or self._batches
        module = whole if isinstance(whole, LightningModule) else Scored(whole)
        trainer = new_trainer(loaded.device, loaded.precision, limit_val_batches=limit, callbacks=[counter])
        try:
            with ExitStack() as patches:
                patches.enter_context(wrapped(module, "log", self._log))
                if limit:
                    source = loaded.data or module
                    patches.enter_context(wrapped(source, "val_dataloader", lambda own: spread_loaders(own())))
                results = trainer.validate(module, datamodule=loaded.data, verbose=False)
            if trainer.received_sigterm:  # the Trainer takes the signal, and acts on it only in a fit
                raise SIGTERMException
        finally:
            whole.to(loaded.device)  # the Trainer leaves it on the CPU
        if not (logged := {name: (one[name], place) for place, one in reversed([*enumerate(results)]) for name in one}):
            raise NothingLogged("The model's validation_step logs no metric.")
        metric = metric or next(name for one in results for name in one)
        if metric not in logged:
            raise ValueError(f"Validation logs no metric {metric!r}. Nearest: {nearest(metric, logged)}.")
        return Score(metric, logged[metric][0], counter.samples[logged[metric][1]])

    def first_score(self, metric: str | None, batches: int | None = None) -> Score | None:
        """The score of the network as it was loaded, or None if it has no validation metric."""
        try:
            return None if self.obstacle else self.score(self._loaded.network, metric, batches)
        except NothingLogged:
            self.obstacle = "the model's validation_step logs no metric"
            return None

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, Metric):
            self.rising[name] = value.higher_is_better
        log(name, value, *args, **kwargs)


class NothingLogged(ValueError):
    pass
