import os
import shlex
import sys

import lightning  # noqa: F401 (its log handlers must not bind to one test's captured stream)
import pytest

from prune_kit.callbacks import report
from prune_kit.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `prune-kit LINE` in an empty folder. Returns what it printed, or its one error message if it `fails`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["prune-kit"])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    monkeypatch.setattr(report, "make_figures", lambda *_: {})  # TensorBoard's take longer than most of these runs

    def run(line, fails=False):
        capsys.readouterr()
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert status == int(fails), err
        assert "Traceback" not in err
        assert err.count("prune-kit: error:") == int(fails)
        return err.partition("prune-kit: error: ")[2] if fails else out

    return run
