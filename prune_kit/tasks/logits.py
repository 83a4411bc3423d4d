"""What the tasks with classes share: telling logits from other numbers, and the KL divergence between two sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.evidence import Evidence, vectors
from prune_kit.tasks.task import Task
from prune_kit.tasks.view import ClassNames, View

SOFTMAXES = ("softmax", "log_softmax")
RULED_OUT, UNLIKELY = -1e4, -30.0  # a model masks a class with the first or less, and the second stands in for that
BY_ITS_LAYERS = "its last layers are a classifier's"  # the weakest reason
FEWEST_CLASSES_OF_A_HEAD = 5  # a head with fewer outputs is as often a regressor's


def divergences(ours: Tensor, wanted: Tensor, *, independent: bool) -> Tensor:
    """KL(wanted ‖ ours) at each position, for classes along axis 1. `independent` classes each have a sigmoid."""
    if independent:
        gaps = F.softplus(ours) - F.softplus(wanted) - wanted.sigmoid() * (ours - wanted)
        return gaps.sum(1)
    return F.kl_div(ours.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)


def divergence_residuals(ours: Tensor, wanted: Tensor, *, independent: bool) -> Tensor:
    """Their squares along axis 1 add up to `divergences`, for small errors."""
    errors = ours - wanted
    if independent:
        return errors * (wanted.sigmoid() * (-wanted).sigmoid() / 2).sqrt()
    chances = wanted.softmax(1)
    return (errors - (chances * errors).sum(1, keepdim=True)) * (chances / 2).sqrt()


def reason_for_logits(evidence: Evidence, *, is_head: bool) -> str | None:
    """`is_head` says that the ops are those of a classifier's last layer."""
    rows = evidence.rows(class_axis(evidence))
    if evidence.maker in SOFTMAXES:
        return f"it comes from a {evidence.maker}"
    if evidence.maker == "sigmoid":
        # A sigmoid also bounds coordinates and pixels, but those seldom lie at its ends.
        is_decided = ((rows - 0.5).abs() > 0.4).float().mean() > 0.6
        return "it comes from a sigmoid, and lies near 0 or 1" if is_decided else None
    if rows.shape[1] == 1:
        return "its values lie well to either side of 0" if _is_two_sided(rows) else None
    if evidence.key.endswith("logits"):
        return f"it is called {evidence.key}"
    if not rows.numel() or not (rows > RULED_OUT).all():
        return "some of its values are ruled out, as classes are" if rows.numel() and evidence.is_from_layer else None
    is_signed = evidence.is_from_layer
    # Some classifiers rectify their logits before they pool them.
    may_be_logits = is_signed or (
        evidence.is_from_rectified_layer and len(evidence.chain) > 1 and evidence.first.ndim == 2
    )
    if may_be_logits and (_has_winners(rows, is_signed=is_signed) or _is_multi_label(rows)):
        return "its values look like logits"
    # Values that hardly follow the input, as an untrained model's, say nothing either way.
    says_nothing = rows.var(0, correction=0).mean() < 0.25 * rows.var(correction=0) and rows.min() < 0
    if is_head and says_nothing and rows.shape[1] >= FEWEST_CLASSES_OF_A_HEAD:
        return BY_ITS_LAYERS
    return None


def class_axis(evidence: Evidence) -> int:
    if evidence.maker in SOFTMAXES and (step := evidence.chain[-1]).outputs[0].shape[1:] == evidence.first.shape[1:]:
        return step.argument(1, "dim") or evidence.channel_axis
    return evidence.channel_axis


def _is_two_sided(rows: Tensor) -> bool:
    """A trained single logit avoids 0. A regressor's values lie on one side of it, or crowd around it."""
    size = rows.abs().mean()
    return bool(size > 2 and rows.min() < 0 < rows.max() and (rows.abs() < size / 4).float().mean() < 0.1)


def _has_winners(rows: Tensor, *, is_signed: bool) -> bool:
    """Training for one class out of many lifts a few logits far above the rest, and leaves their sum alone."""
    classes, centred = rows.shape[1], rows - rows.mean(1, keepdim=True)
    spread = centred.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
    is_skewed = (centred / spread).pow(3).mean() > (0.15 if classes < 5 else 0.4)
    is_sure = rows.softmax(1).amax(1).median() > 0.5 + 0.5 / classes
    if len(rows.argmax(1).unique()) == 1:  # one output in a larger unit wins too
        return False
    if not is_signed:  # rectified features are skewed too
        return bool(is_skewed and is_sure)
    is_balanced = classes * rows.mean(1).var(correction=0) < 0.4 * rows.var(0, correction=0).mean()
    has_negatives = rows.clamp_max(0).norm() > rows.norm() / 10  # counts and prices are skewed too, but seldom negative
    return bool(has_negatives and spread.mean() > 0.5 and (is_skewed or (is_balanced and is_sure)))


def _is_multi_label(rows: Tensor) -> bool:
    """Most labels are clearly absent, and yet many samples clearly have several."""
    return bool(rows.median() < -2 and ((rows > 1).sum(1) > 1).float().mean() > 1 / 3)


class Logits(Task):
    """An output with classes along one axis. `read` gives float32 logits with the classes along axis 1."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._axis, self._maker = class_axis(evidence), evidence.maker
        rows = evidence.rows(self._axis)
        self._rules_out, self.classes = bool((rows <= RULED_OUT).any()), rows.shape[1]
        # A language model also gives several tokens a high logit, and most a low one.
        is_one_of_many = self._maker in SOFTMAXES or evidence.spans_vocabulary
        self.independent = (
            rows.shape[1] == 1 or self._maker == "sigmoid" or (not is_one_of_many and _is_multi_label(rows))
        )
        self._classes_are_positions = evidence.is_bare_sequence

    def read(self, answer: Answer) -> Tensor:
        logits = self._as_logits(answer.padding.without(vectors(answer.tensors[self.output], self._axis)))
        real = answer.padding.mask(logits.shape) if self._classes_are_positions else None
        return logits if real is None else logits.where(real.to(logits.device), UNLIKELY)

    def _as_logits(self, values: Tensor) -> Tensor:
        values = values.float()
        if self._maker == "softmax":
            return values.clamp_min(1e-12).log()
        if self._maker == "sigmoid":
            return values.logit(1e-6)
        return values.masked_fill(values <= RULED_OUT, UNLIKELY) if self._rules_out else values

    def weights(self, wanted: Tensor) -> Tensor:
        """What each position counts for. They add up to 1."""
        return wanted.new_full((), wanted.shape[1] / wanted.numel()).expand_as(wanted[:, 0])

    def loss(self, ours: Tensor, wanted: Tensor) -> Tensor:
        return (divergences(ours, wanted, independent=self.independent) * self.weights(wanted)).sum().clamp_min(0)

    def residuals(self, ours: Tensor, wanted: Tensor) -> Sequence[Tensor]:
        return [divergence_residuals(ours, wanted, independent=self.independent) * self.weights(wanted)[:, None].sqrt()]

    def squared_error(self, ours: Tensor, wanted: Tensor) -> Tensor:
        errors, spread = self._errors_and_spread(ours, wanted)
        return errors.square().mean() / spread.clamp_min(1e-12)

    def _errors_and_spread(self, ours: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Under a softmax, a shift of all of a position's logits changes nothing."""
        errors = ours - wanted
        if self.independent:
            return errors, wanted.square().mean()
        return errors - errors.mean(1, keepdim=True), wanted.var(1, correction=0).mean()

    def state_dict(self) -> dict[str, Any]:
        return {"independent": self.independent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.independent = state["independent"]

    def view(self, answer: Answer, name: ClassNames) -> View:
        """The likeliest classes at the last position."""
        logits = self.read(answer)[-1].flatten()
        top = (logits.sigmoid() if self.independent else logits.softmax(0)).topk(min(len(logits), 3))
        return View(lines=[f"{name(int(label)).strip()} {chance:.0%}" for chance, label in zip(*top)])

    def decided(self, logits: Tensor) -> Tensor:
        """The class at each position, or for independent classes whether each is present."""
        return (logits > 0).long() if self.independent else logits.argmax(1)


def mean_of(tallies: Sequence[Tensor]) -> float:
    return float(torch.cat([tally.flatten() for tally in tallies]).float().mean())
