import logging
import os

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed and ranks there
    caplog.set_level(logging.WARNING, "lightning.pytorch")
