"""The parametrization that `torch.nn.utils.parametrizations.weight_norm` registers has no public name."""

from torch.nn.utils.parametrizations import _WeightNorm as WeightNormStep

__all__ = ["WeightNormStep"]
