"""The `prune-kit` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from prune_kit.cli.errors import describe, exit_status_of_signals, user_errors
from prune_kit.compat.extras import require
from prune_kit.storage.pickled import plain_hyperparameters

_VERBS = {
    "fit": ("runs", "train and prune; with no options, a ResNet-18 on scikit-learn's digits"),
    "validate": ("runs", "score a checkpoint or pruned model on the validation set"),
    "test": ("runs", "score a checkpoint or pruned model on the test set"),
    "inspect": ("dispatch", "show a model's channel groups, their cost, and what is protected"),
    "sensitivity": ("dispatch", "prune one group at a time and score the result"),
    "prune": ("dispatch", "prune in one shot, with no training"),
    "search": ("dispatch", "find the fastest model that loses no more than you can spare"),
    "export": ("dispatch", "write a model as ONNX or as a torch.export program"),
    "report": ("dispatch", "write an HTML page about a run"),
}


def main(args: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        prog="prune-kit", description="Prune a PyTorch model to a budget.", epilog="Each command takes --help."
    )
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")
    for verb, (_, summary) in _VERBS.items():
        verbs.add_parser(verb, help=summary)
    verb = parser.parse_args(args[:1] or ["--help"]).verb
    # As under `python -m`, class paths may name modules in the working folder. Last, so that they shadow nothing.
    sys.path.append(os.getcwd())
    warnings.filterwarnings("ignore", ".*LeafSpec")  # a warning from PyTorch to Lightning, which a user can't act on
    try:
        if args == ["fit"]:
            # This extra includes `cli`, so the user installs only once.
            require("demo", "prune-kit fit with no options")
        require("cli", "The prune-kit command")
        from prune_kit.cli.shorthand import spelt_out

        module = _VERBS[verb][0]
        with exit_status_of_signals(), plain_hyperparameters():  # the latter for checkpoints that Lightning reads
            import_module(f"prune_kit.cli.{module}").run(verb, spelt_out(args[1:], module == "runs"))
    except user_errors() as error:
        if os.environ.get("PRUNE_KIT_DEBUG"):
            raise
        print(f"prune-kit: error: {describe(error)}", file=sys.stderr)
        return 1
    return 0
