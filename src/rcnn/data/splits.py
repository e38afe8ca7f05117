"""The names of splits, and their spellings in file and directory names."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from rcnn.data.problems import escape_unprintable
from rcnn.errors import RcnnError

_CANONICAL_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
}


def normalize_split_name(name: str) -> str:
    """Return the canonical spelling of a split's name. A custom name is only stripped."""
    return _CANONICAL_NAMES.get(name.strip().lower(), name.strip())


def resolve_split_name(name: str, splits: Iterable[str], source: Path) -> str:
    """Return `name` as it is spelled in `splits`, or raise `RcnnError` if the data set `source` lacks it."""
    splits = list(splits)
    if normalize_split_name(name) not in splits:
        available = f"It has: {escape_unprintable(', '.join(splits))}" if splits else "It has no splits"
        raise RcnnError(f"{source}: has no split named {name!r}. {available}.")
    return normalize_split_name(name)


@lru_cache(maxsize=4096)
def find_split_in_name(name: str) -> str | None:
    """Return the split that a file or directory name contains as a word: `instances_val2017` and `Valid` give `val`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    splits = {_CANONICAL_NAMES[word] for word in words if word in _CANONICAL_NAMES}
    if splits == {"train", "val"}:
        return "trainval"
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Return the split if `name` is only a split's name and an optional number, such as `val2017`."""
    return _CANONICAL_NAMES.get(name.rstrip("0123456789_-").lower())


def find_split_in_path(directory: str, root: str) -> str | None:
    """Return the split named by the deepest component of `directory` below `root`."""
    if not directory.startswith(root + "/"):
        return None
    components = directory[len(root) :].split("/")
    return next(filter(None, map(find_split_in_name, reversed(components))), None)
