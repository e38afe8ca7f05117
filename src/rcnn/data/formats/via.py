"""VGG Image Annotator 1 and 2: a project, or its JSON or CSV export. The region attributes are user-defined."""

import json
import math
import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from rcnn.data.directories import get_suffix
from rcnn.data.formats.parsing import JsonObject, has_json_key, parse_number, read_csv_rows, read_head, read_json
from rcnn.data.geometry import Ellipse, Polygon, Rectangle, Shape, convert_xywh
from rcnn.data.labels import DEFAULT_CLASS_NAME, MALFORMED_DATA_ERRORS, ImageEntry, Labels, LabelSource, describe_error
from rcnn.data.problems import ProblemKind
from rcnn.errors import RcnnError

RegionsByImage = defaultdict[tuple[str, str], list[JsonObject]]  # VIA identifies an image by its name and file size
_CSV_HEADER = re.compile(r"^.*region.shape.attributes.*", re.IGNORECASE | re.MULTILINE)
_EXPLICIT_CLASS_ATTRIBUTES = ("class", "label", "category")
_CLASS_ATTRIBUTES = (*_EXPLICIT_CLASS_ATTRIBUTES, "type", "object", "name", "names")  # in order of priority
_SINGLE_CHOICE_TYPES = ("dropdown", "radio", "image")
_BOOLEAN_OPTIONS = frozenset({"yes", "no", "true", "false"})


def matches_head(head: str) -> bool:
    if not head.startswith(("{", "[")):
        return bool(_CSV_HEADER.search(head))
    is_export = has_json_key(head, "regions") and has_json_key(head, "filename")
    return is_export or has_json_key(head, "_via_settings", "_via_img_metadata")


def prepare_files(files: list[str], source: LabelSource, labels: Labels) -> list[str]:
    """Collect attribute definitions by directory. An export has none, but its project or attributes file does."""
    labels.reader_state = {posixpath.dirname(file): {} for file in files}
    for file in source.files:
        definitions = labels.reader_state.get(posixpath.dirname(file))
        if definitions is not None and get_suffix(file) == ".json":
            with suppress(RcnnError, *MALFORMED_DATA_ERRORS):  # any other JSON file
                if has_json_key(read_head(file), "_via_settings", "_via_attributes", "region"):
                    document = read_json(file)
                    definitions.update(document.get("_via_attributes", document)["region"])
    return files


def read_file(file: str, source: LabelSource, labels: Labels) -> None:
    definitions = labels.reader_state[posixpath.dirname(file)]
    if get_suffix(file) == ".csv":
        regions_by_image = _read_csv_regions(file)
    else:
        document = read_json(file)
        regions_by_image = _parse_json_regions(document)
        if "_via_attributes" in document:
            definitions = (document["_via_attributes"] or {}).get("region") or {}
    all_regions = [region for regions in regions_by_image.values() for region in regions]
    attribute = _select_class_attribute(file, all_regions, definitions, labels)
    option_names = _get_option_names(definitions.get(attribute, {}))
    for (name, _), regions in regions_by_image.items():
        entry = labels.add_image(ImageEntry(file, (name,)))
        for position, region in enumerate(regions, 1):
            try:
                if shape := _decode_shape(region["shape_attributes"]):
                    class_name = _get_class_name(region, attribute, option_names)
                    labels.add_shape(entry, labels.get_or_add_class(class_name), shape, position)
                else:
                    detail = f"a {region['shape_attributes']['name']} in {name}"
                    labels.add_problem(ProblemKind.NOT_A_BOX, entry, detail, position)
            except MALFORMED_DATA_ERRORS as error:
                labels.add_problem(ProblemKind.BOX_UNREADABLE, entry, f"{name}: {describe_error(error)}", position)


def _parse_json_regions(document: Any) -> RegionsByImage:
    regions_by_image = RegionsByImage(list)
    for image in document if isinstance(document, list) else document.get("_via_img_metadata", document).values():
        regions = image.get("regions") or []
        key = str(image["filename"]), str(image.get("size"))
        regions_by_image[key] += regions.values() if isinstance(regions, dict) else regions  # VIA 1 has a dict
    return regions_by_image


def _read_csv_regions(file: str) -> RegionsByImage:
    if not (header_line := _CSV_HEADER.search(read_head(file))):
        raise ValueError("it has no column region_shape_attributes")
    rows = read_csv_rows(file, delimiter=max(",;\t", key=header_line[0].count))
    header = next((row for _, row in rows if any(map(_CSV_HEADER.search, row))), [])
    column_names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    regions_by_image = RegionsByImage(list)
    file_sizes: dict[str, str] = {}
    for line_number, row in rows:
        cells = dict(zip(column_names, row + [""] * len(column_names), strict=False))
        name = cells["filename"]
        if name not in file_sizes or cells.get("regionid") == "0":  # the first row of an image
            file_sizes[name] = cells.get("filesize", "")
        regions = regions_by_image[name, file_sizes[name]]
        try:
            shape = json.loads(cells["regionshapeattributes"] or "{}")
            attributes = json.loads(cells["regionattributes"] or "{}")
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line_number}: {error.doc!r:.60} is not JSON") from error
        except RecursionError as error:
            raise ValueError(f"line {line_number} is nested too deeply") from error
        if shape or attributes:
            regions.append({"shape_attributes": shape, "region_attributes": attributes})
    return regions_by_image


def _select_class_attribute(
    file: str, regions: list[JsonObject], definitions: JsonObject, labels: Labels
) -> str | None:
    """Return the attribute that holds the class. A dropdown has priority over free text, unless that is `class`."""
    attributes = (region.get("region_attributes") or {} for region in regions)
    names = sorted({name for values in attributes for name, value in values.items() if value not in ("", {})})
    if len(names) == 1 or not regions:
        return next(iter(names), None)
    if not names:
        detail = f"the regions have no attributes, so their class is {DEFAULT_CLASS_NAME!r}"
        labels.add_problem(ProblemKind.CLASS_NAMING, file, detail)
        return None
    explicit_names = [name for name in names if name.lower() in _EXPLICIT_CLASS_ATTRIBUTES]
    choice_names = [name for name in names if _is_class_choice(definitions.get(name, {}))]
    candidates = explicit_names or choice_names or names
    if len(candidates) > 1:
        candidates = [name for known in _CLASS_ATTRIBUTES for name in candidates if name.lower() == known]
    if not candidates:
        raise RcnnError(f"{file}: which of the attributes {names} holds the class? Name it `class`.")
    labels.add_problem(ProblemKind.CLASS_NAMING, file, f"of the attributes {names}, {candidates[0]!r} is the class")
    return candidates[0]


def _is_class_choice(definition: JsonObject) -> bool:
    """Return whether an attribute selects one of several options, other than yes or no."""
    options = {name.lower() for name in _get_option_names(definition).values()}
    return definition.get("type") in _SINGLE_CHOICE_TYPES and not options <= _BOOLEAN_OPTIONS


def _get_option_names(definition: JsonObject) -> dict[str, str]:
    """Map option ids to the descriptions that VIA displays, or to themselves where those cannot name classes."""
    options: JsonObject = definition.get("options") or {}
    names = {option_id: str(description or "").strip() or option_id for option_id, description in options.items()}
    if definition.get("type") == "image" or len(set(names.values())) < len(names):  # an image option has a URL
        return {option_id: option_id for option_id in options}
    return names


def _get_class_name(region: JsonObject, attribute: str | None, option_names: dict[str, str]) -> object:
    if attribute is None:
        return DEFAULT_CLASS_NAME
    value = (region.get("region_attributes") or {}).get(attribute)
    if isinstance(value, dict):  # checkboxes
        return "+".join(sorted(option_names.get(key, str(key)) for key, is_checked in value.items() if is_checked))
    return option_names.get(str(value), value)


def _decode_shape(attributes: JsonObject) -> Shape | None:
    def read_numbers(*keys: str) -> list[float]:
        return [parse_number(attributes[key]) for key in keys]

    match attributes["name"].strip().lower():
        case "rect":
            return Rectangle(convert_xywh(*read_numbers("x", "y", "width", "height")))
        case "circle":
            return Ellipse(*read_numbers("cx", "cy", "r", "r"))
        case "ellipse":
            ellipse = Ellipse(*read_numbers("cx", "cy", "rx", "ry"))
            ellipse.degrees = math.degrees(parse_number(attributes.get("theta", 0)))
            return ellipse
        case "polygon" | "polyline":  # an outline that was not closed is saved as a polyline
            xs, ys = attributes["all_points_x"], attributes["all_points_y"]
            return Polygon(list(map(parse_number, xs)), list(map(parse_number, ys)))
        case "point":
            return None
    raise ValueError(f"{attributes['name']!r:.40} is not a VIA shape")
