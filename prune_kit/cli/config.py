"""Parse options and YAML as people type them, and report a mistake in one message."""

import pkgutil
import re
from collections import Counter
from contextlib import chdir
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace, get_loader, set_dumper, set_loader
from lightning.pytorch.cli import LightningArgumentParser

from prune_kit.callbacks.settings import with_layer_types
from prune_kit.compat.parsers import actions_of
from prune_kit.runtimes.runtime import Runtime

CONFIGS = (".yaml", ".yml", ".json")
# YAML 1.1 reads 2:4 as 124 (base 60) and 010 as 8 (octal).
_MISREAD_AS_NUMBER = re.compile(r"\d+(:\d+)+|0\d+")


def load_yaml(text: str) -> Any:
    """jsonargparse's loader, which already takes 1e-3, made safe against YAML's silent misreadings."""
    tree = yaml.compose(text, yaml.SafeLoader)
    if isinstance(tree, yaml.CollectionNode):
        _mend(tree, set())
        text = yaml.serialize(tree)
    return get_loader("yaml")(text)


def load_file(path: Path) -> dict[str, Any]:
    try:
        config = load_yaml(path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid UTF-8 YAML: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no `key: value` settings.")
    return config


def config_section(config: str, name: str) -> dict[str, Any]:
    """A section as it is written, which may be in a file of its own."""
    path = Path(config).expanduser()
    section = load_file(path).get(name) or {}
    if isinstance(section, str) and section.lower().endswith(CONFIGS):
        return load_file(path.parent / section)
    if not isinstance(section, dict):
        raise ValueError(f"The {name} section of {config} holds no `key: value` settings.")
    return section


def trainer_precision(config: str) -> Any:
    return config_section(config, "trainer").get("precision")


def _mend(node: yaml.Node, seen: set[int]) -> None:
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and _MISREAD_AS_NUMBER.fullmatch(node.value):
            if ":" in node.value:
                node.tag = "tag:yaml.org,2002:str"
            else:
                node.tag, node.value = "tag:yaml.org,2002:int", str(int(node.value))
        return
    children = node.value
    if isinstance(node, yaml.MappingNode):
        keys = Counter(str(key.value) for key, _ in node.value)
        for key, _ in reversed(node.value):
            if keys[str(key.value)] > 1:
                raise yaml.YAMLError(f"{key.value!r} is set a second time on line {key.start_mark.line + 1}.")
        children = [value for _, value in node.value]
    for child in children:
        _mend(child, seen)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only `load_yaml` would take for a number, such as a class called 008 or 1e3."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._:]+([eE][-+]?\d+)?$"), "-+.0123456789")


def _dump_yaml(config: Any) -> str:
    return yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


set_loader("prune_kit", load_yaml, exceptions=(yaml.YAMLError,))
set_dumper("yaml", _dump_yaml)


def import_callables(options: dict[str, Any]) -> dict[str, Any]:
    """Pruning options with functions and layer types in the place of their import paths, which parse as plain text."""
    found = {key: _imported(options[key]) for key in ("criterion", "runtime", "schedule", "task") if key in options}
    if isinstance(tasks := options.get("task"), dict):
        found["task"] = {name: _imported(task) for name, task in tasks.items()}
    if isinstance(settings := options.get("runtime"), dict):
        found["runtime"] = _runtime(settings)
    return with_layer_types(options | found)


def _runtime(settings: dict[str, Any]) -> Runtime:
    known = [field.name for field in fields(Runtime)]
    for key in settings.keys() - known:
        raise ValueError(f"runtime has no setting {key!r}. It takes {', '.join(known)}.")
    if "name" not in settings:
        raise ValueError("runtime's settings need its name too, such as eager or onnxruntime.")
    return Runtime(**settings | {"name": _imported(settings["name"])})


def _imported(value: Any) -> Any:
    return import_path(value) if isinstance(value, str) and "." in value else value


def import_path(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(f"{path} can't be imported: {error}") from error


class Parser(LightningArgumentParser):
    """Raises ValueError where argparse would print pages of usage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "parser_mode": "prune_kit", "allow_abbrev": False})

    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        """Keep a default class's own defaults unset, or jsonargparse would pass them to a class that replaces it."""
        defaults = super().get_defaults(*args, **kwargs)
        for action in actions_of(self):
            if isinstance(action.default, Namespace):
                # The default data class serves options such as --data.batch_size. With none, the section stays unset.
                unset = action.dest == "data" and "init_args" not in action.default
                defaults[action.dest] = None if unset else action.default.clone()
        return defaults

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """Read a config as UTF-8, and name the file in errors. jsonargparse would decode it by the locale."""
        if not (file := Path(path)).is_file():
            return super().parse_path(path, *args, **kwargs)
        text = _dump_yaml(load_file(file))
        with chdir(file.parent):  # a config names other configs relative to itself
            return self.parse_string(text, file.name, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.search(r"(?:does not accept option '|unrecognized arguments: --)([\w.]+)", message):
            parser = getattr(ex, "subcommand_parser", None) or self
            known = [action.dest for action in actions_of(parser)]
            if nearest := get_close_matches(unknown[1], known, n=1):
                message += f". Did you mean {nearest[0]}?"
        if name := re.search(r'(?s)key "model".*Expected a dot import path string: (\w+)', message):
            message += f"\nA torchvision model's name goes in model.arch: --model.arch {name[1]}"
        if re.search(r'(?s)"data":.*(Expected a dot import path string|Unexpected import path format)', message):
            section = "{class_path: prune_kit.recipes.ImageFolder, init_args: {root: FOLDER}}"
            message += f"\nIn a config, a folder of images is written as data: {section}"
        raise ValueError(message) from ex
