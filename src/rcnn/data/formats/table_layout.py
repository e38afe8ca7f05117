"""Which column of a CSV file has which role: by the header, or without one by the values."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from rcnn.data.formats.parsing import guard_file_read, parse_number, read_head
from rcnn.data.images import is_image
from rcnn.data.splits import parse_split_name
from rcnn.errors import RcnnError

# The column names of each role, in order of priority, in lower case and without spaces or punctuation.
COLUMN_NAMES = {
    role: names.split()
    for role, names in {
        "image": "filename filepath imagepath imagename imagefile imgpath imgname image file path img imageid frame",
        "directory": "folder foldername directory dir",
        "class": "class classname label labelname category categoryname classes labels classid categoryid labelid",
        "x1": "xmin x1 left minx xtl bboxxmin bboxleft",
        "y1": "ymin y1 top miny ytl bboxymin bboxtop",
        "x2": "xmax x2 right maxx xbr bboxxmax",
        "y2": "ymax y2 bottom maxy ybr bboxymax",
        "x": "bboxx boxx x",
        "y": "bboxy boxy y",
        "cx": "xcenter centerx xcentre centrex cx xc",
        "cy": "ycenter centery ycentre centrey cy yc",
        "w": "bboxwidth boxwidth bboxw boxw w width",
        "h": "bboxheight boxheight bboxh boxh h height",
        "width": "imagewidth imgwidth imgw width",
        "height": "imageheight imgheight imgh height",
        "split": "split subset set",
        "crowd": "iscrowd crowd isgroupof",
        "difficult": "difficult isdifficult",
    }.items()
}
MAX_NORMALIZED_VALUE = 1.5  # a normalized box may exceed its image, but larger values are pixels
_BOX_ROLES = [("x1", "y1", "x2", "y2"), ("cx", "cy", "w", "h"), ("x1", "y1", "w", "h"), ("x", "y", "w", "h")]
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_SAMPLE_LINES = 1000
_MAX_LINE_LENGTH = 10_000


class TableLayout:
    """The roles of the columns that `header` names. `header_line` is 0 if the header was inferred."""

    def __init__(self, header: list[str], delimiter: str, header_line: int) -> None:
        self.header = [cell.strip() for cell in header]
        self.delimiter = delimiter
        self.header_line = header_line
        self.names = [re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", cell.lower()) for cell in header]
        indices = {
            role: [self.names.index(name) for name in names if name in self.names]
            for role, names in COLUMN_NAMES.items()
        }
        self.box_roles = next((roles for roles in _BOX_ROLES if all(indices[role] for role in roles)), ())
        self.box_columns = [indices[role][0] for role in self.box_roles]
        # `width` is the box's if the box needs it, and otherwise the image's.
        self.columns = {
            role: index
            for role, candidates in indices.items()
            for index in reversed(candidates)
            if index not in self.box_columns
        }


def find_table_layout(lines: Iterable[str]) -> TableLayout | None:
    sample = [line[:_MAX_LINE_LENGTH].strip("\r\n") for line in itertools.islice(lines, _SAMPLE_LINES)]
    for line_number, line in enumerate(sample[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            layout = TableLayout(_split_line(line, delimiter), delimiter, line_number)
            if layout.box_roles and "image" in layout.columns:
                return layout
    for delimiter in _DELIMITERS:
        if header := _infer_header([_split_line(line, delimiter) for line in sample if line]):
            return TableLayout(header, delimiter, header_line=0)
    return None


def read_table_layout(file: str) -> TableLayout:
    with guard_file_read(file) as path, path.open(encoding="utf-8-sig") as stream:
        if layout := find_table_layout(iter(lambda: stream.readline(2**20), "")):
            return layout
    first_line = read_head(file).partition("\n")[0][:80].strip()
    raise RcnnError(
        f"{file}: no row names the columns, and the values do not determine their order. Add a header with filename, "
        f"class and xmin, ymin, xmax, ymax (or x, y, width, height), in any order. The file begins {first_line!r}"
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _infer_header(rows: list[list[str]]) -> list[str] | None:
    """Return column names for rows that have none, such as RetinaNet's, or None if their order is ambiguous."""
    box_rows = [row for row in rows if any(map(is_image, row)) and sum(map(_is_number, row)) >= 4]
    if not box_rows:
        return None
    for row in itertools.takewhile(lambda row: row is not box_rows[0], rows):
        if sum(map(bool, row)) > 4 and not any(map(is_image, row)):  # a header of unknown names, not a title
            return None
    columns = list(itertools.zip_longest(*box_rows, fillvalue=""))
    header = [_classify_column(column) for column in columns]
    if header.count("filename") != 1 or header.count("class") > 1:
        return None
    numeric_indices = [index for index, name in enumerate(header) if name == "number"]
    complete_rows = [
        [parse_number(row[index]) for index in numeric_indices]
        for row in zip(*columns, strict=True)
        if all(_is_number(row[index]) for index in numeric_indices)
    ]
    names = _name_numeric_columns(complete_rows, "score" if "class" in header else "class") if complete_rows else None
    if not names:
        return None
    for index, name in zip(numeric_indices, names, strict=True):
        header[index] = name
    return header


def _classify_column(cells: tuple[str, ...]) -> str:
    values = [cell for cell in cells if cell]
    if not values:
        return ""
    if 2 * sum(map(is_image, values)) > len(values):
        return "filename"
    if 2 * sum(map(_is_number, values)) > len(values):
        return "number"
    # A class may be named `train`, so only the cells of a column that is in upper case or has several splits count.
    is_split = all(map(parse_split_name, values)) and (values[0].isupper() or len(set(values)) > 1)
    return "split" if is_split else "class"


def _name_numeric_columns(rows: list[list[float]], extra_name: str) -> list[str] | None:
    """Name four box columns, which may have one column `extra_name` or the image size before or after them."""
    candidates = list(_list_numeric_layouts(rows, extra_name))
    if len(candidates) == 2 and len(rows[0]) == 5:  # a class id or a score is smaller than a coordinate
        extra_is_first = max(row[0] for row in rows) < max(row[-1] for row in rows)
        return candidates[1] if extra_is_first else candidates[0]
    return candidates[0] if len(candidates) == 1 else None


def _list_numeric_layouts(rows: list[list[float]], extra_name: str) -> Iterator[list[str]]:
    extra_names = {4: [], 5: [extra_name], 6: ["image_width", "image_height"]}.get(len(rows[0]))
    if extra_names is None:
        return
    for start in sorted({0, len(extra_names)}):
        boxes = [row[start : start + 4] for row in rows]
        extras = [row[:start] + row[start + 4 :] for row in rows]
        if extra_names == ["class"] and not all(extra[0].is_integer() for extra in extras):
            continue
        if len(extra_names) == 2:
            inside_count = sum(box[2] <= size[0] and box[3] <= size[1] for box, size in zip(boxes, extras, strict=True))
            if inside_count < 0.9 * len(rows):
                continue
        # With extra columns, four numbers that are not ordered corners are too weak a signal.
        box_names = _name_box_columns(boxes)
        if box_names and (not extra_names or box_names[2] == "xmax"):
            yield [*extra_names[:start], *box_names, *extra_names[start:]]


def _name_box_columns(boxes: list[list[float]]) -> list[str] | None:
    ordered_fraction = sum(box[0] <= box[2] and box[1] <= box[3] for box in boxes) / len(boxes)
    if ordered_fraction >= 0.9:
        return ["xmin", "ymin", "xmax", "ymax"]
    if all(box[0] <= box[1] and box[2] <= box[3] for box in boxes):
        return ["xmin", "xmax", "ymin", "ymax"] if len(boxes) >= 10 else None
    # Normalized x and y are as often the centre as the top-left corner.
    is_normalized = max(map(max, boxes)) <= MAX_NORMALIZED_VALUE
    return ["x", "y", "width", "height"] if ordered_fraction <= 0.5 and not is_normalized else None


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", cell))
