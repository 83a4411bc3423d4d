"""`help()` describes each public name, its examples run, and all places that list the options agree."""

import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import pytest
import transformers

import prune_kit
from prune_kit import callbacks, ops, recipes
from prune_kit.options import TARGETS, Options
from prune_kit.options.signatures import CutOptions, TargetAndCutOptions
from tests.formats.models import write_photos

PUBLIC = {name: getattr(module, name) for module in (prune_kit, callbacks, ops, recipes) for name in module.__all__}
METHODS = {name: one for name, one in vars(prune_kit.Pruner).items() if inspect.isfunction(one) and name[0] != "_"}
DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}


def section(thing, title):
    found = re.search(rf"(?m)^{title}:\n((?:    .*\n?)+)", inspect.getdoc(thing))
    return found[1] if found else ""


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_a_docstring_describes_each_argument_and_the_result(name):
    signature = inspect.signature(thing := (PUBLIC | METHODS)[name])
    described = re.findall(r"(?m)^    \**(\w+): ", section(thing, "Args"))
    assert sorted(described) == sorted(signature.parameters.keys() - {"self"})
    returns = inspect.isfunction(thing) and str(signature.return_annotation) != "None"
    assert bool(section(thing, "Returns")) == returns
    assert section(thing, "Raises") or name in (*METHODS, "register_rule", "FilterSums")


@pytest.fixture
def files_that_examples_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(Path("images"))
    Path("lines.txt").write_text("a b\nb\nb a\n")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("my-bert")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("my-bert")


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.usefixtures("files_that_examples_name", "brief_recovery")
@pytest.mark.filterwarnings("ignore")
def test_an_example_runs(name):
    example, failures = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0), []
    result = doctest.DocTestRunner(verbose=False).run(example, out=failures.append)
    assert result.attempted and not result.failed, "".join(failures)


@pytest.mark.parametrize("name", ["prune", "Pruner", "search", "PruningCallback"])
def test_a_signature_has_each_option_with_its_default(name):
    parameters = inspect.signature(PUBLIC[name]).parameters
    shown = {key: one.default for key, one in parameters.items() if key in DEFAULTS and one.kind is one.KEYWORD_ONLY}
    target = {} if name == "search" else {"sparsity": 0.5}
    assert shown.keys() == DEFAULTS.keys() - (set() if target else set(TARGETS))
    unset = {"sparsity": 0.5} | ({} if target else {"dimensions": "all"})
    assert Options.parse(shown | {"sparsity": 0.5}) == Options.parse(unset)


def test_editors_see_each_option():
    assert TargetAndCutOptions.__annotations__.keys() == DEFAULTS.keys()
    assert CutOptions.__annotations__.keys() == DEFAULTS.keys() - set(TARGETS)


def test_the_manual_has_a_row_for_each_option_with_its_default():
    manual = (Path(__file__).parents[1] / "docs" / "options.md").read_text("utf-8")
    tables = re.findall(r"(?m)^\| (?:option|target) \|.*\n((?:\|.*\n)+)", manual)
    rows = dict(re.findall(r"(?m)^\| `(\w+)[^|]*\| ([^|]*) \|", "".join(tables)))
    assert rows.keys() == DEFAULTS.keys()
    for name, default in DEFAULTS.items():
        if isinstance(default, str | int):
            assert rows[name].strip('`"') == str(default), name
