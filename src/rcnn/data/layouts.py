"""Assignment of images to splits, following the common directory layouts and list files."""

import posixpath
from collections import defaultdict
from pathlib import PurePosixPath

from rcnn.data.formats.parsing import read_lines
from rcnn.data.image_index import IMAGE_DIRECTORY_PATTERN, ImageIndex, normalize_case, split_path
from rcnn.data.labels import ImageEntry, Labels, LabelSource, SplitDirectory
from rcnn.data.problems import ProblemKind
from rcnn.data.splits import find_split_in_name, find_split_in_path, normalize_split_name, parse_split_name


def assign_splits_from_label_paths(labels: Labels, source: LabelSource, has_file_per_image: bool) -> None:
    """Give each entry that declares no split the one in its label file's name or directory."""
    if not source.is_dataset_root:
        return
    splits_by_file: dict[str, tuple[str, ...]] = {}
    for entry in labels.entries:
        if entry.label_file not in splits_by_file:
            directory, _, name = entry.label_file.rpartition("/")
            split_in_name = None if has_file_per_image else find_split_in_name(name)
            split = split_in_name or find_split_in_path(directory, source.root)
            splits_by_file[entry.label_file] = (split,) if split else ()
        entry.splits = entry.splits or splits_by_file[entry.label_file]


def find_split_lists(source: LabelSource) -> list[tuple[str, str]]:
    """Return (split, file) for VOC's `ImageSets/Main/*.txt` and for files named like `train.txt`."""
    split_lists = []
    for file in source.files:
        if not file.lower().endswith(".txt"):
            continue
        *_, grandparent, parent, stem = ["", *file[:-4].split("/")]
        if grandparent.lower() == "imagesets":
            if parent.lower() == "main":  # its siblings hold the lists of VOC's other tasks
                split_lists.append((normalize_split_name(stem), file))
        elif split := parse_split_name(stem.removeprefix("autosplit_").removesuffix("_list")):
            split_lists.append((split, file))
    return split_lists


def resolve_splits(labels: Labels, entries: list[ImageEntry], source: LabelSource, image_root: str) -> None:
    """Set each entry's final `splits`. Lists and `data.yaml` take precedence; image directories are the fallback."""
    if declared := _collect_declared_splits(labels, entries):
        declared_names = {split for splits in declared.values() for split in splits}
        for entry in entries:
            remaining = tuple(split for split in entry.splits if split not in declared_names)
            entry.splits = tuple(dict.fromkeys(declared.get(entry, remaining)))
    elif not any(entry.splits for entry in entries):
        _assign_splits_from_image_paths(entries, image_root)
    elif _is_train_a_class_directory(labels, entries, source):
        for entry in entries:
            entry.splits = ()
    if split_names := ", ".join(sorted({split for entry in entries for split in entry.splits})):
        for entry in entries:
            if not entry.splits:
                labels.add_problem(ProblemKind.NO_SPLIT, entry, f"{entry.name} is in none of {split_names}")


def _collect_declared_splits(labels: Labels, entries: list[ImageEntry]) -> dict[ImageEntry, list[str]]:
    declared = defaultdict(list)
    if labels.split_lists:
        entries_by_path = {entry.path: entry for entry in entries}
        index = ImageIndex(entries_by_path)
        for split, file in labels.split_lists:
            for path in _read_split_list(labels, file, index):
                declared[entries_by_path[path]].append(split)
    for declaration in labels.split_directories:
        for entry in _find_entries_in_directory(declaration, entries):
            declared[entry].append(declaration.split)
    return declared


def _assign_splits_from_image_paths(entries: list[ImageEntry], root: str) -> None:
    directories = [entry.path.rpartition("/")[0] for entry in entries]
    split_by_directory = {directory: find_split_in_path(directory, root) for directory in set(directories)}
    if len(set(split_by_directory.values()) - {None}) > 1:  # a single such directory does not partition the data
        for entry, directory in zip(entries, directories, strict=True):
            split = split_by_directory[directory]
            entry.splits = (split,) if split else ()


def _is_train_a_class_directory(labels: Labels, entries: list[ImageEntry], source: LabelSource) -> bool:
    """Return whether there is a directory per class, and `train` is the vehicle rather than a split."""
    if "train" not in labels.classes or {entry.splits for entry in entries} != {(), ("train",)}:
        return False
    directories = {posixpath.dirname(entry.label_file) for entry in entries if entry.splits}
    return all(find_split_in_path(directory, source.root) for directory in directories)


def _read_split_list(labels: Labels, file: str, index: ImageIndex) -> list[str]:
    """Return the paths of the images that `file` lists."""
    lines = [(number, line.strip()) for number, line in enumerate(read_lines(file), 1) if line.strip()]
    if all(line.split()[1:] in (["1"], ["-1"], ["0"]) for _, line in lines):  # VOC's per-class list
        return []
    if index.has_stem(PurePosixPath(file).stem) and "imagesets" not in file.lower():
        return []  # the labels of an image named train.jpg
    paths, unmatched = [], []
    for number, line in lines:
        # Some lists have the label file's path in a second column.
        matches = index.find_paths(line, file) or index.find_paths(line.split()[0], file)
        if len(matches) == 1:
            paths += matches
        else:
            unmatched.append(f"line {number}, {line!r}")
    if unmatched:
        detail = f"{len(unmatched)} of {len(lines)} lines name no single labelled image; the first is {unmatched[0]}"
        labels.add_problem(ProblemKind.LIST_UNMATCHED, file, detail)
    return paths


def _find_entries_in_directory(declaration: SplitDirectory, entries: list[ImageEntry]) -> list[ImageEntry]:
    """Return the entries under the declared path or, as it may be another machine's, its longest existing suffix."""
    prefix = declaration.directory + "/"
    if members := [entry for entry in entries if entry.path.startswith(prefix)]:
        return members
    components = split_path(normalize_case(declaration.declared_path))
    min_length = 2 if IMAGE_DIRECTORY_PATTERN.fullmatch(components[-1]) else 1  # `images` alone matches every split
    # The names of directories above the data set's root are irrelevant.
    common_prefix = posixpath.commonprefix([declaration.config_file, *(entry.path for entry in entries)])
    root_length = len(common_prefix.rpartition("/")[0])
    for length in range(len(components), min_length - 1, -1):
        suffix = "/".join(["", *components[-length:], ""])
        if members := [entry for entry in entries if suffix in normalize_case(entry.path[root_length:])]:
            return members
    return []
