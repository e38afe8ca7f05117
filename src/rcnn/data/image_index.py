"""Lookup of image files by the names in labels, which come from other machines and need not be unique."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from rcnn.data.images import is_image
from rcnn.data.splits import find_split_in_name

IMAGE_DIRECTORY_PATTERN = re.compile(r"(jpe?g|png)?[ _-]?(images?|imgs?)|photos|pictures|frames", re.IGNORECASE)
_MAX_SCORED_CANDIDATES = 8  # more candidates than this are first filtered by directory


def split_path(path: str) -> list[str]:
    """Return the components of a path from any operating system, without the drive, `.` and `..`."""
    if "/" not in path and "\\" not in path:
        return [path.strip()]
    components = path.strip().replace("\\", "/").split("/")
    return [name for name in components if name not in ("", ".", "..") and not name.endswith(":")] or [""]


def normalize_case(text: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as equal."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def decode_percent_escapes(text: str) -> str:
    """Decode a name that was taken from a URL. Escapes that are not UTF-8 stay distinct from each other."""
    return unquote(text, errors="surrogateescape")


def normalize_name(text: str) -> str:
    """Return a key that ignores case, Unicode normalisation and percent-encoding."""
    return normalize_case(decode_percent_escapes(text))


def strip_image_suffix(name: str) -> str:
    """Remove an image extension only: many names contain other dots."""
    return name.rpartition(".")[0] if is_image(name) else name


def strip_upload_prefix(path: str) -> str:
    """Remove the eight hex digits that Label Studio prepends to an uploaded file's name."""
    return re.sub(r"(^|[/\\])[0-9a-f]{8}-([^/\\]+)$", r"\1\2", path)


class ImageIndex:
    """Image paths, indexed by normalised stem."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        self._directory_names: set[str] = set()
        self._paths_by_stem_and_directory: dict[str, dict[str, list[str]]] = {}
        for path in paths:
            directory, _, name = path.rpartition("/")
            self._paths_by_stem[normalize_name(strip_image_suffix(name))].append(path)
            self._directory_names.add(normalize_name(directory.rpartition("/")[2]))

    def has_stem(self, stem: str) -> bool:
        return normalize_name(stem) in self._paths_by_stem

    def find_paths(self, image_name: str, label_file: str) -> list[str]:
        """Return the best matches for `image_name` in `label_file`: none, one, or several with equal scores."""
        if not self._paths_by_stem:
            return []
        paths = self._find_best_matches(image_name, label_file)
        if not paths and "%2f" in image_name.lower():  # the separators are encoded too
            return self._find_best_matches(decode_percent_escapes(image_name), label_file)
        return paths

    def _find_best_matches(self, image_name: str, label_file: str) -> list[str]:
        *directories, name = split_path(image_name)
        stem = normalize_name(strip_image_suffix(name))
        paths = self._paths_by_stem.get(stem, [])
        if len(paths) > _MAX_SCORED_CANDIDATES:
            paths = self._filter_by_directory(stem, [*directories, *posixpath.splitext(label_file)[0].split("/")])
        if directories and (parent := normalize_name(directories[-1])) in self._directory_names:
            # The directory that the label names exists, so a file of that name in another one is another image.
            label_directory = posixpath.dirname(label_file)
            paths = [
                path
                for path in paths
                if normalize_name(path.split("/")[-2]) == parent or posixpath.dirname(path) == label_directory
            ]
        if len(paths) < 2:
            return paths
        scores = [score_image_match(path, image_name, label_file) for path in paths]
        best_score = max(scores)
        best_paths = [path for path, score in zip(paths, scores, strict=True) if score == best_score]
        is_one_file = 1 < len(best_paths) <= _MAX_SCORED_CANDIDATES and len(set(map(os.path.realpath, best_paths))) == 1
        return best_paths[:1] if is_one_file else best_paths

    def _filter_by_directory(self, stem: str, directory_names: list[str]) -> list[str]:
        """Return the paths of `stem` under the most selective of `directory_names`.

        This keeps matching linear when every video has its own directory and the same frame names.
        """
        if stem not in self._paths_by_stem_and_directory:
            self._paths_by_stem_and_directory[stem] = defaultdict(list)
            for path in self._paths_by_stem[stem]:
                for directory in set(map(normalize_name, path.split("/")[:-1])):
                    self._paths_by_stem_and_directory[stem][directory].append(path)
        by_directory = self._paths_by_stem_and_directory[stem]
        subsets = (by_directory[name] for name in map(normalize_name, directory_names) if name in by_directory)
        return min(subsets, key=len, default=self._paths_by_stem[stem])


class MatchScore(NamedTuple):
    """Evidence that an image is the one that a label names. Compared lexicographically; greater is better."""

    matching_parent_count: int  # trailing directories shared with the name in the label
    shared_directory_count: int  # with the label file's path: images/a/1.jpg for labels/a/1.txt
    has_same_split: bool
    has_same_encoding: bool  # "a%20b" prefers a file of that name to "a b"
    has_same_extension: bool
    has_only_expected_directories: bool
    is_in_label_ancestor: bool
    has_exact_name: bool


def score_image_match(path: str, image_name: str, label_file: str) -> MatchScore:
    """Score the image at `path` as the referent of `image_name` in `label_file`."""
    *declared_directories, declared_name = split_path(image_name)
    declared_directories = [normalize_name(name) for name in declared_directories]
    *directories, name = normalize_name(path).split("/")
    *label_directories, label_name = normalize_name(label_file).split("/")
    common_depth = len(posixpath.commonprefix([directories, label_directories]))
    image_branch = directories[common_depth:]
    label_branch = [*label_directories[common_depth:], label_name.rpartition(".")[0]]
    shared_splits = set(map(find_split_in_name, image_branch)) & set(map(find_split_in_name, label_branch))
    expected_directories = {*label_branch, *declared_directories}
    literal_stems = {normalize_case(strip_image_suffix(text)) for text in (posixpath.basename(path), declared_name)}
    return MatchScore(
        matching_parent_count=len(posixpath.commonprefix([directories[::-1], declared_directories[::-1]])),
        shared_directory_count=common_depth + sum(directory in label_branch for directory in image_branch),
        has_same_split=bool(shared_splits - {None}),
        has_same_encoding=len(literal_stems) == 1,
        has_same_extension=name == normalize_name(declared_name),
        has_only_expected_directories=all(
            directory in expected_directories or IMAGE_DIRECTORY_PATTERN.fullmatch(directory)
            for directory in image_branch
        ),
        is_in_label_ancestor=not image_branch,
        has_exact_name=path.endswith(f"/{declared_name}"),
    )
