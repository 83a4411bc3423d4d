"""Criteria: how much each channel or weight matters."""
