"""Numbers that should stay as they are. This assumes least, so it serves wherever the task is unclear."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.model.nested import is_images
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.augmentation import Augmentation
from prune_kit.tasks.evidence import Evidence, vectors
from prune_kit.tasks.task import Task
from prune_kit.tasks.view import ClassNames, View

FEW_COLUMNS = 8  # so few may each have a unit of their own. More are features, of which some hardly ever move.


def _resized_input(answer: Answer, output: Tensor) -> Tensor | None:
    images = answer.images
    if images is None or output.ndim != 4 or images.shape[:2] != output.shape[:2]:
        return None
    images = images.to(output.device, torch.float32)
    return images if images.shape == output.shape else F.interpolate(images, output.shape[2:], mode="bicubic")


def input_gain(evidence: Evidence) -> float:
    """For an output that is mostly the input image again, the factor between the two. Otherwise 0."""
    output = evidence.first.float()
    if (images := _resized_input(evidence.answers[0], output)) is None:
        return 0.0
    pair = torch.stack([(one - one.mean((0, 2, 3), keepdim=True)).flatten() for one in (images, output)])
    covariance = pair @ pair.T
    is_related = covariance[0, 1] > 0.7 * covariance.diagonal().prod().sqrt()
    return float(covariance[0, 1] / covariance[0, 0]) if is_related else 0.0


class Regression(Task):
    """`read` gives [rows, columns], each column in units of its spread.

    From an image-to-image net's output it first takes the input away, so that what counts is the change that it makes.
    """

    name, order = "regression", 9
    least: ClassVar = {"explained variance": 0.9}

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._axis, self._gain, self._spreads = evidence.channel_axis, input_gain(evidence), torch.ones(1)
        self._is_bare = evidence.is_bare_sequence
        if self._gain:  # resampling would change the noise or blur that such a net works on
            self.augmentation = Augmentation.FLIPS
        parts = [self._rows(answer) for answer in evidence.answers if self.output in answer.tensors]
        rows = torch.cat([part for part in parts if part.shape[1] == parts[0].shape[1]]).nan_to_num(0, 0, 0)
        variances, squares = rows.var(0, correction=0), rows.square().mean(0)
        moves = variances > 1e-10 * squares
        if not moves.any():  # a single sample, or a constant
            variances = (1e-3 * squares.nan_to_num(0).mean() + 1e-12).expand_as(variances)
        else:
            typical = variances[moves].median()
            variances = variances.where(moves, typical).clamp_min(0.1 * typical * (len(variances) > FEW_COLUMNS))
        self._spreads, self.unit = variances.sqrt(), min(float(variances.mean()), 1.0)

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str:
        return "it is the input image with a change" if input_gain(evidence) else "nothing says that it means more"

    def _rows(self, answer: Answer) -> Tensor:
        values = answer.tensors[self.output].float()
        if self._gain and (images := _resized_input(answer, values)) is not None:
            values = values - self._gain * images
        return answer.padding.without(values[..., None] if self._is_bare else vectors(values, self._axis))

    def read(self, answer: Answer) -> Tensor:
        rows = self._rows(answer)
        spreads = self._spreads.to(rows.device)
        return rows / (spreads if len(spreads) == rows.shape[1] else spreads.mean())

    def residuals(self, ours: Tensor, wanted: Tensor) -> Sequence[Tensor]:
        return [(ours - wanted).where(wanted.isfinite(), 0) / wanted.numel() ** 0.5]

    def squared_error(self, ours: Tensor, wanted: Tensor) -> Tensor:
        return self.loss(ours, wanted)

    def tally(self, ours: Tensor, wanted: Tensor) -> Tensor:
        """For each column: its rows, their mean, their variance and their mean squared error.

        torchmetrics' R² would need all the rows, and passes over the error of a column that does not vary.
        """
        ours, wanted = (values.where(wanted.isfinite(), 0) for values in (ours, wanted))
        variances, means = torch.var_mean(wanted, 0, correction=0)
        return torch.stack(
            [torch.full_like(means, len(wanted)), means, variances, (ours - wanted).square().mean(0)]
        ).cpu()

    def metrics(self, tallies: Sequence[Tensor]) -> dict[str, float]:
        error = spread = values = 0.0
        for width in {tally.shape[1] for tally in tallies}:  # a signal's columns are its steps, which vary in number
            rows, means, variances, errors = torch.stack([one for one in tallies if one.shape[1] == width], 1).double()
            mean = (rows * means).sum(0) / rows.sum(0)
            spread += float((rows * (variances + (means - mean).square())).sum())
            error, values = error + float((rows * errors).sum()), values + float(rows.sum())
        # Where these samples show too little of the spread to measure by, the columns' own unit serves.
        return {"explained variance": 1 - error / (spread if spread >= 0.1 * values else values)}

    def state_dict(self) -> dict[str, Any]:
        return {"unit": self.unit, "gain": self._gain, "spreads": self._spreads}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.unit, self._gain, self._spreads = state["unit"], state["gain"], state["spreads"]

    def view(self, answer: Answer, name: ClassNames) -> View:
        """A map is a picture: its first channel, unless it has three. With an image for input, depth has no channel."""
        values = answer.tensors[self.output]
        values = values[:, None] if values.ndim == 3 and answer.images is not None else values
        if not is_images(values):
            return super().view(answer, name)
        return View(picture=values[0] if values.shape[1] == 3 else values[0, :1])

    def describe(self, metrics: Mapping[str, float]) -> str:
        explained = metrics["explained variance"]
        if self._gain:
            return f"{min(1 - explained, 1):.1%} of the effect that the dense model has on its input is lost"
        return f"the outputs explain {explained:.1%} of the variance of the dense model's"
