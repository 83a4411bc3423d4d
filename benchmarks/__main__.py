"""Run categories of the benchmark catalogue, and print a table for each."""

import argparse
import importlib
import json
import pkgutil
import platform
from collections.abc import Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from benchmarks import categories
from benchmarks.catalogue import Row
from prune_kit.storage.atomic import atomic_write


def environment() -> dict[str, Any]:
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torchvision": version("torchvision"),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def tables(rows: Sequence[Row]) -> str:
    """Markdown, with a new table wherever the columns change."""
    blocks = []
    for columns, alike in groupby(rows, key=list):
        lines = [columns, *([cell(value) for value in row.values()] for row in alike)]
        widths = [max(map(len, column)) for column in zip(*lines)]
        lines.insert(1, ["-" * width for width in widths])
        blocks.append("\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines))
    return "\n\n".join(blocks)


def main(argv: Sequence[str] | None = None) -> None:
    known = [module.name for module in pkgutil.iter_modules(categories.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("category", nargs="*", help=f"any of {', '.join(known)} (default: all that can run here)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the rows, the card and the versions")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.category if name not in known]:
        parser.error(f"no category {unknown[0]!r}; choose from {', '.join(known)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {options.json}")
    modules = {name: importlib.import_module(f"{categories.__name__}.{name}") for name in options.category or known}
    skipped = [name for name, module in modules.items() if module.NEEDS_GPU and not torch.cuda.is_available()]
    if skipped and options.category:
        parser.error(f"{skipped[0]} needs an NVIDIA GPU")

    report: dict[str, Any] = {"environment": environment(), "categories": {}}
    print(", ".join(f"{key} {value}" for key, value in report["environment"].items() if value))
    for name, module in modules.items():
        print(f"\n## {name}: {(module.__doc__ or '').splitlines()[0]}\n", flush=True)
        if name in skipped:
            print("Skipped: needs an NVIDIA GPU.")
            continue
        torch.manual_seed(0)
        rows = report["categories"][name] = []
        try:
            for row in module.run():
                rows.append(row)
                if options.json:  # after each row, so that a later failure loses nothing
                    with atomic_write(options.json) as temporary:
                        temporary.write_text(json.dumps(report, indent=1))
        finally:
            print(tables(rows), flush=True)


if __name__ == "__main__":
    main()
