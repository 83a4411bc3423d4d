"""Prune PyTorch models to a budget."""
