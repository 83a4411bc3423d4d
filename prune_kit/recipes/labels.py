"""Which of a pretrained model's outputs each class folder stands for."""

import re
from collections import Counter


def match_classes(labels: list[list[str]], folders: list[str]) -> list[str] | None:
    """A class name for each output: that of its folder, if it has one. None if a folder matches no output.

    `labels` has each output's known names. If the folders have other names, there must be one folder for each output.
    """
    named = {(_plain(name), index) for index, names in enumerate(labels) for name in names}
    uses = Counter(name for name, _ in named)
    places = {name: index for name, index in named if uses[name] == 1}
    found = {places[_plain(folder)]: folder for folder in folders if _plain(folder) in places}
    if len(found) == len(folders):
        return [found.get(index, names[0]) for index, names in enumerate(labels)]
    ordered = sorted(folders, key=int) if all(map(str.isdecimal, folders)) else folders
    if len(folders) == len(labels) and all(ordered[index] == folder for index, folder in found.items()):
        return ordered
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()
