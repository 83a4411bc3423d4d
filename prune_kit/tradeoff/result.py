"""What a search found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prune_kit.model.example import Example
from prune_kit.reporting.deployment import Exported, checked_suffix, export
from prune_kit.reporting.text import columns, count
from prune_kit.storage.paths import PathLike
from prune_kit.tasks.inference import TaskOption
from prune_kit.tradeoff.files import Kept

DENSE, PRUNED, RESIZED, INT8 = "dense", "pruned", "resize alone", "int8 alone"


@dataclass(frozen=True, kw_only=True)
class Point:
    """One model that was timed and evaluated. `metric` is None if that failed, and `error` then says why."""

    kind: str
    speedup: float
    metric: float | None
    macs: float
    params: int
    file_bytes: int
    cut: str
    error: str | None = None
    model: nn.Module = field(repr=False)
    file: Kept | None = field(default=None, repr=False, compare=False)
    """Under ONNX Runtime, the file that was timed."""


@dataclass(kw_only=True)
class Found:
    """`points` has the dense model first, then the others from the slowest on."""

    points: list[Point]
    metric_name: str
    max_drop: float | None
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False
    samples: int | None = None
    """How many the metric rests on, unless `evaluate` gave it."""
    example: Example = field(default=Example(), repr=False)
    task: TaskOption = field(default=None, repr=False)

    @property
    def best(self) -> Point:
        """The fastest within `max_drop`, or with no such limit, the fastest that has a metric."""
        accepted = [self.points[0], *filter(self.accepts, self.points)]
        fastest = max(accepted, key=lambda point: (point.speedup, point.metric))
        # Files of one shape, such as a resize with and without recovery, differ in speed only by noise.
        alike = (one for one in accepted if (one.cut, one.macs) == (fastest.cut, fastest.macs))
        return max(alike, key=lambda point: point.metric or 0) if fastest.cut else fastest

    @property
    def model(self) -> Any:
        return self.best.model

    def export(self, path: PathLike) -> Exported:
        """Write the chosen model. Under ONNX Runtime, that is the very file that was timed.

        Args:
            path: A name that ends in .onnx or .pt2.

        Returns:
            The file's figures, as from `prune_kit.export`.

        Raises:
            ValueError: If the model can't be exported, or an int8 file is given another suffix than .onnx.
        """
        kept = self.best.file
        if kept and checked_suffix(path) == ".onnx":
            return kept.copy_to(path)
        if kept and kept.exported.quantisation:
            raise ValueError(f"The chosen model is an int8 ONNX file, so its name must end in .onnx; got {path}.")
        return export(self.model, self.example, path, task=self.task)

    def accepts(self, point: Point) -> bool:
        dense = self.points[0].metric
        if point.metric is None or dense is None:
            return False
        # A drop of just that much counts, also where the metric was rounded to float32.
        return self.max_drop is None or dense - point.metric <= self.max_drop + 1e-6 * abs(dense)

    @property
    def verdict(self) -> str:
        dense, best = self.points[0], self.best
        limit = "" if self.max_drop is None else f" within a drop of {self.max_drop:g}"
        if best is dense or best.metric is None or dense.metric is None:
            return f"No faster model was found{limit}, so the result is the dense one."
        basis = f", on {self.samples} held-out samples" if self.samples else ""
        alone = " It is int8 alone: no cut beat that." * (best.kind == INT8)
        return (
            f"The fastest model{limit} runs {best.speedup:.2f}× as fast as the dense one, and its {self.metric_name} "
            f"is {best.metric:.4f} against {dense.metric:.4f} ({best.metric - dense.metric:+.4f}){basis}.{alone}"
        )

    def rows(self) -> list[tuple[str, ...]]:
        """A header, then a row for each point."""
        rows: list[tuple[str, ...]] = [("", "Speed", self.metric_name, "MACs", "Parameters", "File size", "Cut")]
        for point in self.points:
            name, metric = (
                point.kind + " (chosen)" * (point is self.best),
                "-" if point.metric is None else f"{point.metric:.4f}",
            )
            sizes = count(point.macs), count(point.params), count(point.file_bytes, "B")
            rows.append((name, f"{point.speedup:.2f}×", metric, *sizes, point.cut))
        return rows

    def as_json(self) -> dict[str, Any]:
        points = [
            {key: value for key, value in vars(one).items() if key not in ("model", "file")} for one in self.points
        ]
        head = {"verdict": self.verdict, "metric": self.metric_name, "max_drop": self.max_drop, "notes": self.notes}
        return head | {
            "samples": self.samples,
            "chosen": next(at for at, point in enumerate(self.points) if point is self.best),
            "points": points,
        }

    def __str__(self) -> str:
        return "\n".join([columns(self.rows(), "<>>>>><"), *self.notes, self.verdict])
