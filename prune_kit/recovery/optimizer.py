"""The optimizer of a recovery: Muon (Jordan et al.) for matrices where that pays, and Adam for the rest.

Muon gives each direction of a matrix's update the same length. A pruned layer must relearn many weak directions, which
Adam leaves for last. PyTorch's own Muon takes no conv's weight, and would launch fifteen products for each layer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ROUNDS, POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)  # Jordan et al.'s Newton-Schulz iteration
MOMENTUM = 0.9
UPDATE_RMS = 1.2  # several times that of Adam's updates, which makes one learning rate the best for both
FEWEST_ROWS = 16


def _sides(weight: Tensor) -> list[int]:
    return sorted([len(weight), weight.shape[1:].numel()])


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and _sides(weight)[0] >= FEWEST_ROWS


def muon_macs(weights: Iterable[Tensor]) -> int:
    """What Muon adds to each step."""
    return ROUNDS * sum(short**2 * (2 * long + short) for short, long in map(_sides, filter(_is_matrix, weights)))


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of wide matrices, with the same singular vectors, and with singular values near 1."""
    a, b, c = POLYNOMIAL
    for _ in range(ROUNDS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class Optimizer:
    """Each tensor's learning rate is the common one, times its RMS and its factor. A step never waits for the GPU.

    With a `muon_dtype`, matrices get Muon's update, worked out in that precision.
    """

    def __init__(self, weights: Sequence[Tensor], factors: Sequence[float], muon_dtype: torch.dtype | None) -> None:
        sizes = torch.stack([weight.detach().square().mean().sqrt() for weight in weights])
        sizes = sizes.nan_to_num(0, 0).clamp_min(1e-3)  # a tensor may be empty
        by_shape, by_size = defaultdict(list), defaultdict(list)
        for weight, size in zip(weights, (sizes * sizes.new_tensor(factors)).tolist()):
            if muon_dtype and _is_matrix(weight):
                by_shape[tuple((side - 1).bit_length() for side in _sides(weight))].append((weight, size))
            else:
                by_size[2 ** round(math.log2(size))].append(weight)  # powers of 2 leave few groups
        self._weights = weights
        self._stacks = [_Stack(members, muon_dtype) for members in by_shape.values()] if muon_dtype else []
        # The rates are tensors, since a CUDA graph would fix a number at its first value. The first is the common one.
        self._scales, self._rates = sizes.new_tensor([1, *by_size]), sizes.new_zeros(1 + len(by_size))
        groups = [{"params": members, "lr": rate} for members, rate in zip(by_size.values(), self._rates[1:])]
        self._adam = torch.optim.Adam(
            groups or [{"params": []}], betas=(0.9, 0.99), fused=True, capturable=sizes.is_cuda
        )

    def set_rate(self, rate: float) -> None:
        torch.mul(self._scales, rate, out=self._rates)

    def reset(self) -> None:
        """Forget all steps so far. This works in place, so a captured step stays valid."""
        moments = [tensor for state in self._adam.state.values() for tensor in state.values()]
        for tensor in moments + [stack.momentum for stack in self._stacks]:
            tensor.zero_()

    @torch.no_grad()
    def step(self) -> None:
        """Gradients that have overflowed are left out. All are cleared."""
        norm = torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._adam.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]  # as GradScaler tells it
        self._adam.step()
        for stack in self._stacks:
            stack.step(self._rates[0])
        for weight in self._weights:
            weight.grad = None


class _Stack:
    """Matrices of about one shape, padded to be a batch. Zeros around a matrix don't change its update."""

    def __init__(self, members: Sequence[tuple[Tensor, float]], dtype: torch.dtype) -> None:
        self._weights, self._dtype = [weight for weight, _ in members], dtype
        first = self._weights[0].detach()
        shape = [math.ceil(max(sides) / 8) * 8 for sides in zip(*map(_sides, self._weights))]  # for tensor cores
        self.momentum = first.new_zeros(len(members), *shape)
        # An orthogonal matrix has an RMS of one over the root of its longer side.
        scales = [UPDATE_RMS * size * _sides(weight)[1] ** 0.5 for weight, size in members]
        self._scales = first.new_tensor(scales).view(-1, 1, 1)

    def step(self, rate: Tensor) -> None:
        gradients = torch.zeros_like(self.momentum)
        for weight, padded in zip(self._weights, gradients):
            if weight.grad is not None:
                _inside(padded, weight).copy_(weight.grad)
        self.momentum.lerp_(gradients.nan_to_num_(0, 0, 0), 1 - MOMENTUM)
        ahead = gradients.lerp_(self.momentum, MOMENTUM)  # Nesterov's
        ahead /= ahead.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
        updates = orthogonalised(ahead.to(self._dtype)) * (rate * self._scales)
        for weight, padded in zip(self._weights, updates):
            weight.sub_(_inside(padded, weight))


def _inside(padded: Tensor, weight: Tensor) -> Tensor:
    """The part of a wide matrix that stands for `weight`, as a view of its shape."""
    short, long = _sides(weight)
    matrix = padded[:short, :long]
    return (matrix if len(weight) == short else matrix.T).unflatten(1, weight.shape[1:])
