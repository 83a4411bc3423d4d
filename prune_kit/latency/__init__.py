"""Measuring time: of single ops, and of whole models under each runtime."""
