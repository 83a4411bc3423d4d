from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).parents[2]


def macs(model, *shape):
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.randn(shape, device=next(model.parameters()).device))
    return counter.get_total_flops() // 2


def row(table, label):
    """The cells of a printed table's row."""
    return next(line for line in table.splitlines() if line.startswith(label)).removeprefix(label).split()
