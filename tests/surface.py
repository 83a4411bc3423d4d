"""Everything that a user's program or config can name, as one flat list."""

import contextlib
import importlib
import inspect
import io
import re

from prune_kit.cli import main

PACKAGES = ("prune_kit", *(f"prune_kit.{name}" for name in ("callbacks", "graph", "ops", "recipes", "reporting")))
VERBS = ("fit", "validate", "test", "inspect", "sensitivity", "prune", "search", "export", "report")


def arguments(name, function):
    yield name
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind == argument.KEYWORD_ONLY:
            yield f"{name}({argument.name})"
        elif argument.kind == argument.POSITIONAL_OR_KEYWORD:
            yield f"{name}({argument.name})"
            yield f"{name}({argument.name} at {place})"


def python_names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield from arguments(path, value)
            if isinstance(value, type):
                yield f"{value.__module__}.{name}"  # as a saved config may spell it
                for member, attribute in inspect.getmembers(value):
                    if member.startswith("_"):
                        continue
                    if isinstance(attribute, property):
                        yield f"{path}.{member}"
                    elif inspect.isfunction(attribute) and attribute.__module__.startswith("prune_kit"):
                        yield from arguments(f"{path}.{member}", attribute)


def flags():
    for verb in VERBS:
        with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.suppress(SystemExit):
            main([verb, "--help"])
        for flag in re.findall(r"(?m)^  (?:-\w(?: \w+)?, )?(--[\w.]+)", shown.getvalue()):
            if not flag.startswith("--trainer."):  # Lightning's own
                yield f"prune-kit {verb} {flag}"


def surface():
    return sorted({*python_names(), *flags()})
