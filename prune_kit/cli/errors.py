"""Turn a user's mistake into one message, and an interruption into an exit status."""

import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What jsonargparse says about each branch of a union type buries the one line that matters.
_UNION_DETAIL = re.compile(
    r"(?:- )?(?:Does not validate against|Subtypes:|Errors:|Given value type:|Given value: (?:[\[{]|N[a-zA-Z]+\()"
    r"|Expected a (?:<class 'NoneType'>|path but)|Subclass types expect|a (?:class path|dict with))"
)
_LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")


def user_errors() -> tuple[type[Exception], ...]:
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    return ValueError, TypeError, OSError, ImportError, MisconfigurationException


@contextmanager
def exit_status_of_signals() -> Iterator[None]:
    """Exit as a shell reports a signal. Lightning would exit with 0 at SIGTERM, as if the run had finished."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
            if os.environ.get("PRUNE_KIT_DEBUG"):
                raise
            raise SystemExit(128 + signal.SIGINT) from None
        from lightning.pytorch.utilities.exceptions import SIGTERMException

        if isinstance(stop, SIGTERMException):
            raise SystemExit(128 + signal.SIGTERM) from None
        raise


def describe(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()]
    if "in DataLoader worker" in str(error):
        lines = lines[-1:]  # PyTorch puts the worker's traceback in the message
    lines = [line.removeprefix("- ") for line in lines if line and not _UNION_DETAIL.match(line)]
    lines += _place_in_own_code(error)
    message = "\n  ".join(dict.fromkeys(lines)).replace('Parser key "', 'Option "')
    return re.sub(r"<class '([\w.]+)'>|typing\.Literal", r"\1", message) or type(error).__name__


def _place_in_own_code(error: BaseException) -> list[str]:
    """Name the line of the user's code that raised the error, so that their bug is not taken for a wrong option."""
    if error.__cause__ and (place := _place_in_own_code(error.__cause__)):
        return place
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARIES) and "-packages" not in frame.filename:
            return [f"It arose in {frame.filename}, line {frame.lineno}. For a traceback, set PRUNE_KIT_DEBUG=1."]
    return []
