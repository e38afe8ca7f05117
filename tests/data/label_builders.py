"""Builders of small label files and images for tests. They do not use the library's writers."""

import base64
import io
import json
from collections import Counter

from PIL import Image


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=(100, 80), **options):
    """Write a grey image. The path is stored as a comment, so that JPEG files differ in content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "grey").save(path, comment=str(path), **options)
    return path


def build_voc(objects, name="", size=(100, 80)):
    """Each of `objects` is (class, x1, y1, x2, y2), optionally followed by XML fragments."""
    items = "".join(
        f"<object>{''.join(fragments)}<name>{label}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for label, x1, y1, x2, y2, *fragments in objects
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation><filename>{name}</filename>{size_element}{items}</annotation>"


def build_coco(images, categories, annotations):
    """`images` and `categories` map ids to names; `annotations` are (image id, category id, bbox)."""
    return {
        "images": [{"id": id_, "file_name": name, "width": 100, "height": 80} for id_, name in images.items()],
        "categories": [{"id": id_, "name": name} for id_, name in categories.items()],
        "annotations": [{"image_id": i, "category_id": c, "bbox": box} for i, c, box in annotations],
    }


def get_boxes_by_image(dataset, digits=2):
    """Map each image name to its sorted (class, x1, y1, x2, y2) tuples."""
    return {
        sample.name: sorted(
            (dataset.classes[label], *(round(value, digits) for value in box))
            for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
        )
        for sample in dataset
    }


def count_problem_kinds(dataset_or_report):
    return Counter(problem.kind.name for problem in dataset_or_report.problems)


def get_names_by_split(dataset):
    return {name: list(dataset.split(name).names) for name in dataset.splits}


def encode_png(pixels):
    """Return a uint8 array as a base64 PNG."""
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
