"""The options that all entry points share: their checks, and their place in signatures."""

from prune_kit.options.shared import DIMENSIONS, TARGETS, WIDTHS, Options, check_count, check_number

__all__ = ["DIMENSIONS", "TARGETS", "WIDTHS", "Options", "check_count", "check_number"]
