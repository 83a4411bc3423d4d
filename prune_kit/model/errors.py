"""Quoting an error from a user's code."""

from __future__ import annotations


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
