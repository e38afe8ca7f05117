"""CSV: one row per box. Open Images and RetinaNet files are such tables."""

import io
import posixpath
import re
import unicodedata
from collections import defaultdict

from rcnn.data.formats.parsing import parse_flags, parse_image_dimension, parse_number, read_csv_rows
from rcnn.data.formats.table_layout import (
    COLUMN_NAMES,
    MAX_NORMALIZED_VALUE,
    TableLayout,
    find_table_layout,
    read_table_layout,
)
from rcnn.data.geometry import Box, convert_cxcywh, convert_xywh
from rcnn.data.images import is_image
from rcnn.data.labels import DEFAULT_CLASS_NAME, MALFORMED_DATA_ERRORS, ImageEntry, Labels, LabelSource
from rcnn.data.problems import ProblemKind
from rcnn.data.splits import find_split_in_path, normalize_split_name
from rcnn.errors import RcnnError

_NON_CLASS_COLUMNS = {"", "id", "index", "unnamed0", "score", "confidence", "area", "source"}
_CLASS_COLUMN_PATTERN = re.compile(r".*(class|label|category|type|species|name|object|tag)")
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")


def matches_head(head: str) -> bool:
    return find_table_layout(io.StringIO(head, newline=None)) is not None


def read_file(file: str, source: LabelSource, labels: Labels) -> None:
    layout = read_table_layout(file)
    if not layout.header_line:
        detail = f"has no header, so its columns are read as {', '.join(name or '(empty)' for name in layout.header)}"
        labels.add_problem(ProblemKind.LABELS_REINTERPRETED, file, detail)
    columns = layout.columns | _find_class_column(file, layout, labels)
    column_count = len(layout.header)
    class_names = _read_open_images_names(file, source) if "labelname" in layout.names else {}
    paths_by_split_and_name = _index_files_by_split(source) if "split" in columns else {}
    coordinate_parser = _CoordinateParser(file, layout.delimiter)
    entries: dict[str, ImageEntry] = {}
    first_coordinate = len(labels.coordinates)
    for line_number, row in read_csv_rows(file, layout.delimiter):
        is_comment = row[0].startswith("#") and not any(row[1:])
        is_title = not layout.header_line and not entries and not any(map(is_image, row))
        if line_number <= layout.header_line or row == layout.header or is_comment or is_title:
            continue
        if len(row) < column_count and "\n" in row[-1]:
            raise RcnnError(f"{file}: a quotation mark before line {line_number} is never closed")
        row += [""] * (column_count - len(row))
        cells = {role: row[index] for role, index in columns.items()}
        split = normalize_split_name(cells.get("split", ""))
        image_path = paths_by_split_and_name.get((split, cells["image"])) or _get_image_path(cells)
        entry = entries.get(image_path)
        if not entry and image_path:
            width, height = parse_image_dimension(cells.get("width")), parse_image_dimension(cells.get("height"))
            entry = entries[image_path] = labels.add_image(ImageEntry(file, (image_path,), width, height))
        if entry and split and split not in entry.splits:
            entry.splits += (split,)
        try:
            if not entry:
                raise ValueError("it names no image")
            if any(row[column_count:]):
                raise ValueError(f"it has {len(row)} cells, but the table has {column_count} columns")
            if not cells.get("class") and not any(row[index] for index in layout.box_columns):
                continue  # an image without objects
            values = [coordinate_parser.parse_coordinate(row[index], line_number) for index in layout.box_columns]
            class_name = cells.get("class", DEFAULT_CLASS_NAME)
            class_index = labels.get_or_add_class(class_names.get(class_name, class_name))
            flags = parse_flags(cells.get("crowd"), cells.get("difficult"))
            labels.add_box(entry, class_index, _convert_box(layout.box_roles, values), line_number, flags)
        except MALFORMED_DATA_ERRORS as error:
            labels.reject_box(entry or file, line_number, error)
    coordinate_parser.check_ambiguous_values()
    # The table is normalized, as Open Images is, if at most 1% of its coordinates could be pixels.
    coordinates = labels.coordinates[first_coordinate:]
    if sum(value > MAX_NORMALIZED_VALUE for value in coordinates) <= 0.01 * len(coordinates):
        for entry in entries.values():
            entry.is_normalized = True


def _index_files_by_split(source: LabelSource) -> dict[tuple[str | None, str], str]:
    """Map (split, file name) to a path where that is unique, so that train/1.jpg and val/1.jpg stay two images."""
    paths_by_key = defaultdict(list)
    for path in source.files:
        directory, _, name = path.rpartition("/")
        paths_by_key[find_split_in_path(directory, source.root), name].append(path)
    return {key: paths[0] for key, paths in paths_by_key.items() if len(paths) == 1}


def _get_image_path(cells: dict[str, str]) -> str:
    """Return a normalized path, since the rows of one image may have been written on different systems."""
    path = cells["image"].replace("\\", "/").removeprefix("./")
    return f"{cells['directory']}/{path}" if path and cells.get("directory") and "/" not in path else path


def _convert_box(box_roles: tuple[str, ...], values: list[float]) -> Box:
    if box_roles[2] == "x2":
        return values[0], values[1], values[2], values[3]
    return convert_cxcywh(*values) if box_roles[0] == "cx" else convert_xywh(*values)


class _CoordinateParser:
    """Parses coordinates, and collects the evidence on whether `1,234` means 1.234 or 1234."""

    def __init__(self, file: str, delimiter: str) -> None:
        self.file = file
        self.default_decimal_marks = {"."} if delimiter == "," else set()
        self.has_integers = False
        self.decimal_marks: set[str] = set()  # those seen in unambiguous values
        self.ambiguous_values: dict[str, tuple[int, str]] = {}  # mark -> first (line number, text)

    def parse_coordinate(self, text: str, line_number: int) -> float:
        if text.isdecimal():
            self.has_integers = True
            return float(text)
        text = unicodedata.normalize("NFKC", text)  # full-width digits and marks
        if "," in text and "." in text:  # the first is a thousands separator
            text = text.replace(min(",.", key=text.rindex), "")
        elif match := _THOUSANDS_PATTERN.fullmatch(text):
            self.ambiguous_values.setdefault(match[1], (line_number, text))
            return parse_number(text)
        self.decimal_marks.update(mark for mark in ",." if mark in text)
        return parse_number("".join(text.split()))

    def check_ambiguous_values(self) -> None:
        for mark, (line_number, text) in self.ambiguous_values.items():
            # Without any integer the mark is decimal: otherwise every coordinate would be 1,000 or more.
            assumed_marks = self.default_decimal_marks if self.has_integers else {mark}
            if mark not in (self.decimal_marks or assumed_marks):
                raise RcnnError(
                    f"{self.file}: line {line_number}: {text!r} could be {parse_number(text):g} or "
                    f"{text.replace(mark, '')}. Save the numbers without thousands separators."
                )


def _find_class_column(file: str, layout: TableLayout, labels: Labels) -> dict[str, int]:
    """Return `{"class": index}` for a class column with a custom name, such as `cell_type`."""
    if "class" in layout.columns:
        return {}
    known_names = _NON_CLASS_COLUMNS.union(*COLUMN_NAMES.values())
    unused = [index for index, name in enumerate(layout.names) if name not in known_names]
    candidates = [index for index in unused if _CLASS_COLUMN_PATTERN.fullmatch(layout.names[index])] or unused
    titles = [layout.header[index] for index in candidates]
    if len(candidates) > 1:
        raise RcnnError(f"{file}: which of the columns {titles} holds the class? Name it `class`.")
    if not candidates:
        labels.add_problem(
            ProblemKind.CLASS_NAMING, file, f"has no class column, so the class is {DEFAULT_CLASS_NAME!r}"
        )
        return {}
    labels.add_problem(ProblemKind.CLASS_NAMING, file, f"the column {titles[0]!r} is read as the class")
    return {"class": candidates[0]}


def _read_open_images_names(file: str, source: LabelSource) -> dict[str, str]:
    """Map ids such as /m/01g317 to names, from the Open Images class descriptions nearest to `file`."""
    tables = [path for path in source.files if re.search(r"(class-descriptions[^/]*|/classes)\.csv$", path)]
    if not tables:
        return {}
    nearest_table = max(tables, key=lambda path: len(posixpath.commonprefix([path, file])))
    return {row[0]: row[1] for _, row in read_csv_rows(nearest_table) if row[1:] and row[0].startswith("/")}
