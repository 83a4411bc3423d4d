"""Which subfolders of a data folder are its splits, and which its classes."""

import re
from pathlib import Path

from prune_kit.recipes.images import is_image, is_visible

_SPLITS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])"),
    "val": re.compile(r"(?<![a-z])(val|valid|validate|validation|dev|eval|evaluation)(set|data)?(?![a-z])"),
    "test": re.compile(r"(?<![a-z])test(ing|s)?(set|data)?(?![a-z])"),
}


class Layout:
    """`splits` has a "train" folder, and may have "val" and "test". `classes` is empty for a folder with none.

    `unlabelled` is the folder to read where classes don't matter, and `unused` is what lies outside every split.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.unused: list[Path] = []
        # An archive often unpacks into one folder around all the rest.
        while len(inside := subfolders(self.root)) == 1 and subfolders(inside[0]):
            self.unused += loose_images(self.root)
            self.root = inside[0]
        named = {split: [one for one in inside if words.search(one.name.lower())] for split, words in _SPLITS.items()}
        # A class may be called "train" too. A split has classes inside it, or only other splits beside it.
        only_splits = bool(inside) and set(inside) == {folder for found in named.values() for folder in found}
        has_splits = any(map(subfolders, named["train"])) or (only_splits and sum(map(bool, named.values())) > 1)
        self.splits, self.unlabelled = {"train": self.root}, root
        if has_splits:
            if not named["train"]:
                raise FileNotFoundError(f"{self.root} has no train folder. Give one of its subfolders as the data.")
            chosen = {split: _only(split, found) for split, found in named.items() if found}
            self.splits = {split: _unwrapped(split, folder) for split, folder in chosen.items()}
            self.unlabelled = self.splits["train"]
            self.unused += [*(one for one in inside if one not in chosen.values()), *loose_images(self.root)]
        self.classes = [folder.name for folder in subfolders(self.splits["train"])]


def subfolders(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if is_visible(path.name) and path.is_dir()), key=lambda p: p.name)


def loose_images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and is_image(path))


def _unwrapped(split: str, folder: Path) -> Path:
    """train/train/CLASS, as when each split came in an archive of its own."""
    inside = subfolders(folder)
    is_wrapped = len(inside) == 1 and _SPLITS[split].search(inside[0].name.lower()) and subfolders(inside[0])
    return inside[0] if is_wrapped else folder


def _only(split: str, folders: list[Path]) -> Path:
    found = [folder for folder in folders if folder.name == split] or folders
    if len(found) > 1:
        raise ValueError(f"Both {found[0]} and {found[1]} could be the {split} folder. Call the right one {split}.")
    return found[0]
