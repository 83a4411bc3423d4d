"""Private names of argparse."""

from __future__ import annotations

from argparse import Action, ArgumentParser


def actions_of(parser: ArgumentParser) -> list[Action]:
    """argparse has no public list of a parser's arguments."""
    return parser._actions
