"""YOLO's `data.yaml`: its content, its splits, and the directories that belong to its data set."""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from posixpath import isdir, isfile  # unlike `Path`, these accept an overlong name on Python 3.12
from typing import Any

import yaml

from rcnn.data import limits
from rcnn.data.directories import get_absolute_path, get_suffix, list_files
from rcnn.data.formats.parsing import guard_file_read, read_lines
from rcnn.data.image_index import IMAGE_DIRECTORY_PATTERN, score_image_match, split_path
from rcnn.data.labels import Labels, LabelSource, SplitDirectory
from rcnn.data.splits import find_split_in_name, normalize_split_name, parse_split_name
from rcnn.errors import RcnnError

YAML_SUFFIXES = (".yaml", ".yml")
_LABEL_DIRECTORY_PATTERN = re.compile(r"(yolo[ _-]?)?(labels?|annotations?)", re.IGNORECASE)
_NULL_VALUES = ("", "null", "~")


class DatasetConfig:
    """A `data.yaml`. Its paths may be relative to `path`, to the file, or to a directory on another computer."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.directory = posixpath.dirname(file)
        self.content = _read_yaml(file)
        self.split_paths = [
            (key, path)
            for key, value in self.content.items()
            for path in _parse_paths(value)
            if key not in ("path", "names") and (find_split_in_name(key) or path.startswith("images/"))
        ]
        if not self.split_paths and not {"names", "nc"} & self.content.keys():
            raise RcnnError(f"{file}: has none of `names`, `nc` and `train`, so it does not describe YOLO data")
        root = _join_path(self.directory, next(iter(_parse_paths(self.content.get("path"))), "."))
        self.root = root if isdir(root) else self.directory

    def resolve_path(self, declared_path: str) -> str | None:
        """Return the existing file or directory that `declared_path` denotes."""
        return next(filter(_exists, _list_path_candidates(declared_path, [self.root, self.directory])), None)

    @cached_property
    def dataset_directories(self) -> set[str]:
        """The image and label directories of the splits, and of undeclared splits beside them."""
        image_directories = set()
        for _, declared_path in self.split_paths:
            if not (path := self.resolve_path(declared_path)):
                continue
            if get_suffix(path) == ".txt":
                image_directories |= self._resolve_listed_directories(path)
            else:
                image_directories.add(path)
        image_directories |= {sibling for path in image_directories for sibling in _find_sibling_splits(path)}
        label_directories = {directory for path in image_directories for directory in _find_label_directories(path)}
        return image_directories | label_directories

    def contains_directory(self, directory: str) -> bool:
        return any(path.as_posix() in self.dataset_directories for path in (Path(directory), *Path(directory).parents))

    def add_splits(self, source: LabelSource, labels: Labels) -> None:
        for key, declared_path in self.split_paths:
            split, path = normalize_split_name(key), self.resolve_path(declared_path)
            if path and not f"{path}/".startswith(f"{source.root}/"):  # a copy of the data still names the original
                path = None
            if get_suffix(declared_path) != ".txt":
                labels.split_directories.append(SplitDirectory(split, self.file, path or declared_path))
                continue
            if not path:
                candidates = [file for file in source.files if file.endswith(f"/{split_path(declared_path)[-1]}")]
                score = partial(score_image_match, image_name=declared_path, label_file=self.file)
                path = max(candidates, key=score, default=None)
            if path:  # the key has priority over the split in the list's file name
                kept = [(name, file) for name, file in labels.split_lists if file != path or name in self.content]
                labels.split_lists = list(dict.fromkeys([*kept, (split, path)]))

    def _resolve_listed_directories(self, list_file: str) -> set[str]:
        list_directory = posixpath.dirname(list_file)
        lines = [line.strip().replace("\\", "/") for line in read_lines(list_file) if line.strip()]
        directories = set()
        for declared_path in set(map(posixpath.dirname, lines)):
            candidates = _list_path_candidates(declared_path, [list_directory, self.root, self.directory])
            directories.add(next(filter(isdir, candidates), self.root))
        return directories


def find_dataset_files(config_file: str) -> LabelSource:
    """Return the files of the data set that `config_file` describes, without those of others under its `path`."""
    config = DatasetConfig(config_file)
    directories = sorted(config.dataset_directories)
    if not directories and config.split_paths and config.root != config.directory:
        key, declared_path = config.split_paths[0]
        raise RcnnError(f"{config_file}: `{key}` is {declared_path!r}, which does not exist in {config.root}")
    files = {file for directory in directories for file in list_files(directory)}
    if not any(get_suffix(file) == ".txt" for file in files):  # the labels are not in a conventional directory
        directories = [_find_dataset_root(directories) if directories else config.root]
        files = set(list_files(directories[0]))
    is_under_root = all(f"{directory}/".startswith(f"{config.root}/") for directory in directories)
    root = config.root if is_under_root else _find_dataset_root(directories)
    resolved_paths = [config.resolve_path(declared_path) for _, declared_path in config.split_paths]
    files |= {path for path in resolved_paths if path and get_suffix(path) == ".txt"}
    files = {file for file in files if get_suffix(file) not in YAML_SUFFIXES}
    return LabelSource(root, [config_file, *sorted(files)], is_dataset_root=True, config_file=config_file)


def _list_path_candidates(declared_path: str, base_directories: list[str]) -> Iterator[str]:
    """Yield the paths that `declared_path` may denote, most likely first."""
    # Roboflow writes ../train/images for a directory beside data.yaml; the literal path could be another data set.
    for path in (declared_path.removeprefix("../"), declared_path):
        yield from (_join_path(base, path) for base in base_directories)
    # A path from another computer matches by its end, but `images` alone would match every split.
    parts = split_path(declared_path)
    min_part_count = 2 if IMAGE_DIRECTORY_PATTERN.fullmatch(parts[-1]) else 1
    is_absolute = declared_path.startswith("/") or ":" in declared_path
    for start in range(len(parts) - min_part_count + 1):
        bases = base_directories if is_absolute else base_directories[-1:]
        yield from (_join_path(base, "/".join(parts[start:])) for base in bases)


def _find_sibling_splits(directory: str) -> list[str]:
    """Return the directories such as `images/test` for `images/train`, or `test/images` for `train/images`."""
    path = Path(directory)
    if parse_split_name(path.name):
        is_under_images = IMAGE_DIRECTORY_PATTERN.fullmatch(path.parent.name)
        siblings = [other for other in path.parent.glob("*/") if is_under_images or parse_split_name(other.name)]
    elif parse_split_name(path.parent.name) and IMAGE_DIRECTORY_PATTERN.fullmatch(path.name):
        siblings = [other / path.name for other in path.parent.parent.glob("*/") if parse_split_name(other.name)]
    else:
        return []
    return [sibling.as_posix() for sibling in siblings if isdir(sibling.as_posix())]


def _find_label_directories(image_directory: str) -> list[str]:
    """Replace the last `images` in `image_directory` by `labels`, as YOLO trainers do."""
    path = Path(image_directory)
    for ancestor in (path, *path.parents):
        if IMAGE_DIRECTORY_PATTERN.fullmatch(ancestor.name):
            roots = [other for other in ancestor.parent.glob("*/") if _LABEL_DIRECTORY_PATTERN.fullmatch(other.name)]
            return list(filter(isdir, ((root / path.relative_to(ancestor)).as_posix() for root in roots)))
    return []


def _find_dataset_root(directories: list[str]) -> str:
    """Return the deepest common ancestor of `directories` that is neither a split nor an image directory."""
    root = Path(posixpath.commonpath(directories))
    while parse_split_name(root.name) or IMAGE_DIRECTORY_PATTERN.fullmatch(root.name):
        root = root.parent
    return root.as_posix()


def _join_path(directory: str, path: str) -> str:
    return get_absolute_path(Path(directory, path))


def _exists(path: str) -> bool:
    return isfile(path) if get_suffix(path) == ".txt" else isdir(path)


def _parse_paths(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [path.replace("\\", "/") for path in values if isinstance(path, str) and path not in _NULL_VALUES]


def _read_yaml(file: str) -> dict[str, Any]:
    with guard_file_read(file, limits.MAX_YAML_BYTES) as path:
        try:
            # `BaseLoader` keeps every scalar a string, so that classes named `no` or `010` keep their names.
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise RcnnError(f"{file}: not YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if value not in _NULL_VALUES}
