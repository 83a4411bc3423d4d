"""`--data photos`, `--data lines.txt` and `--model timm/resnet50.a1_in1k`, spelt out as the parser takes them."""

import re
from collections.abc import Sequence
from pathlib import Path

from prune_kit import recipes
from prune_kit.cli.config import CONFIGS
from prune_kit.cli.origins import CLASSIFIER, FOLDER, TEXT_FILE
from prune_kit.recipes.hub import is_hub_model, lasting_name

_HAS_SHORTHAND = r"--(data|model|(pruning\.)?runtime)="


def spelt_out(args: Sequence[str], has_model_flag: bool) -> list[str]:
    if has_model_flag and args and _is_hub_name_or_folder(args[0]):  # first, as the other commands take it
        args = ["--model", *args]
    words = [part for arg in args for part in (arg.split("=", 1) if re.match(_HAS_SHORTHAND, arg) else [arg])]
    result = []
    for flag, word, following in zip(["", *words], words, [*words[1:], "--"]):
        if flag == "--data" and _is_text_file(word):
            result += [TEXT_FILE, f"--data.path={word}"]
        elif flag == "--data" and _is_data_folder(word):
            result += [FOLDER, f"--data.root={word}"]
        elif flag == "--model" and _is_hub_name_or_folder(word):
            result += [CLASSIFIER, f"--model.arch={lasting_name(word)}"]
        elif flag.endswith(("--runtime", ".runtime")) and _has_settings(flag, args) and not word.startswith("{"):
            result[-1:] = [f"{flag}.name", word]  # or the first setting would replace the name
        elif word in ("--portable", "--pruning.portable") and following.lower() not in ("true", "false"):
            result += [word, "true"]  # as a switch, like --int8
        else:
            result.append(word)
    return result


def _has_settings(flag: str, args: Sequence[str]) -> bool:
    return any(arg.startswith(f"{flag}.") for arg in args)


def _is_hub_name_or_folder(word: str) -> bool:
    """Whether the word names a hub model or any folder, even a missing one, so that an error is about the folder."""
    if word.lower().endswith(CONFIGS) or word.startswith("{") or (path := Path(word)).is_file():
        return False
    return is_hub_model(word) or path.is_dir() or word.startswith((".", "/"))


def _is_text_file(word: str) -> bool:
    if word.lower().endswith(CONFIGS) or word.startswith("{"):
        return False
    return (path := Path(word).expanduser()).is_file() or (path.suffix.lower() == ".txt" and not path.is_dir())


def _is_data_folder(word: str) -> bool:
    """A path that doesn't exist counts too, so that the error is about the folder and not about a class."""
    if word in ("", "null", *recipes.__all__) or word.startswith(("{", "-")) or word.lower().endswith(CONFIGS):
        return False
    is_class_path = all(map(str.isidentifier, word.split("."))) and not (word.isidentifier() and word.islower())
    return not is_class_path or Path(word).is_dir()
