"""The structural cuts other than widths, one file each. CONTRIBUTING.md shows how to add one."""

from prune_kit.dimensions.blocks import Blocks
from prune_kit.dimensions.dimension import Dimension
from prune_kit.dimensions.first_token import FirstTokenOnly
from prune_kit.dimensions.layers import WholeLayers
from prune_kit.dimensions.resolution import Resolution
from prune_kit.dimensions.upsampling import Upsampling

__all__ = ["KINDS", "PORTABLE", "Dimension"]

# In a mix, one stops short of the target, and the next makes up the rest. Edits are also made in this order.
KINDS: tuple[type[Dimension], ...] = Upsampling, Resolution, Blocks, FirstTokenOnly
# What stands in for a kind with portable=True. A config can't describe the others.
PORTABLE: dict[type[Dimension], type[Dimension]] = {Blocks: WholeLayers}
