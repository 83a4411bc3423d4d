"""The manual's code runs, and its commands, configs and links are real."""

import contextlib
import inspect
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from prune_kit.callbacks import PruningCallback
from prune_kit.cli import main
from tests.callbacks.helpers import Module, Network, loader, samples

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def pages_with(language):
    return pytest.mark.parametrize("page", sorted(p for p in PAGES if blocks(p, language)), ids=lambda page: page.stem)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("sys.argv", ["prune-kit"])


@pages_with("python")
@pytest.mark.usefixtures("brief_recovery")
def test_python_runs(page):
    model = Network()
    names = {"MyModule": Module, "module": Module(), "MyNet": Network, "model": model, "images": samples(8)[0]}
    names |= {"loader": loader(), "optimizer": torch.optim.SGD(model.parameters(), 0.01)}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    if "small" in names:
        assert sum(map(torch.numel, names["small"].parameters())) < sum(map(torch.numel, Network().parameters()))


def printed(capsys, *args):
    with contextlib.suppress(SystemExit):
        main(args)
    return capsys.readouterr().out


def test_commands_use_real_flags(capsys):
    lines = [shlex.split(line) for page in PAGES for line in re.findall(r"(?m)^prune-kit .*", page.read_text("utf-8"))]
    helps = {verb: printed(capsys, verb, "--help") for verb in {line[1] for line in lines}}
    assert len(helps) >= 7
    for _, verb, *words in lines:
        for flag in filter(lambda word: word.startswith("--"), words):
            assert re.search(rf"{flag}\b(?![.\w])", helps[verb]), f"{verb} {flag}"


@pages_with("yaml")
def test_configs_parse(page, capsys):
    for block in blocks(page, "yaml"):
        Path("run.yaml").write_text(block)
        parsed = yaml.safe_load(printed(capsys, "fit", "--config", "run.yaml", "--print_config"))
        assert yaml.safe_load(block)["pruning"].items() <= parsed["pruning"].items()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page.name}: {anchor}"


def test_every_option_is_described():
    manual = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("options.md", "callback.md"))
    assert not [name for name in inspect.signature(PruningCallback).parameters if f"`{name}" not in manual]
