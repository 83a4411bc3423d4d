"""Costs, choices, and the search from a target to a Plan."""
