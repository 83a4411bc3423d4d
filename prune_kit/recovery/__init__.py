"""Calibration data, the refit, and distillation."""
