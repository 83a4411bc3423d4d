"""Measuring time: of single ops, and of a model's cuts against the dense one."""
