"""Turns a speed-up into widths, by measuring the device."""

from prune_kit.latency.planner import plan_widths

__all__ = ["plan_widths"]
