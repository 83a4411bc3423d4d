"""Keeping masks and optimizer state in step with the weights."""
