"""Which of a pretrained model's outputs each class folder stands for."""

import re
from collections import Counter


def match_classes(labels: list[list[str]], folders: list[str]) -> list[str] | None:
    """A name for each output, which is its folder's if it has one. None if some folder can't be placed.

    `labels` has the names that each output goes by. Folders that go by other names must be one for each output.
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
