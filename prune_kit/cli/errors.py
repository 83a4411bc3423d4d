"""Turn a user's mistake into one message."""

import re
import sys
import traceback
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


def describe(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()]
    if "in DataLoader worker" in str(error):
        lines = lines[-1:]  # PyTorch puts the worker's traceback in the message
    lines = [line.removeprefix("- ") for line in lines if line and not _UNION_DETAIL.match(line)]
    lines += _place_in_own_code(error)
    message = "\n  ".join(dict.fromkeys(lines)).replace('Parser key "', 'Option "')
    return re.sub(r"<class '([\w.]+)'>|typing\.Literal", r"\1", message) or type(error).__name__


def _place_in_own_code(error: BaseException) -> list[str]:
    """A bug in the user's module raises the same types as a mistake in an option, and needs more than its message."""
    if error.__cause__ and (place := _place_in_own_code(error.__cause__)):
        return place
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARIES) and "-packages" not in frame.filename:
            return [f"It arose in {frame.filename}, line {frame.lineno}. For a traceback, set PRUNE_KIT_DEBUG=1."]
    return []
