"""Self-contained HTML pages: they need no other file and no network, and users' text is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from rcnn.storage.files import write_text


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader("rcnn.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["percent"] = lambda value: "n/a" if value is None else f"{100 * value:.1f}"
    html = environment.get_template(template).render(values)
    write_text(path, html.encode(errors="replace").decode())  # a file name may contain lone surrogates


def encode_data_url(image: Image.Image, max_side: int, format: str = "jpeg") -> str:
    """Return a data URL of `image`, downscaled if a side exceeds `max_side` pixels."""
    if max(image.size) > max_side:
        width, height = (max(round(side * max_side / max(image.size)), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    buffer = io.BytesIO()
    image.save(buffer, format, quality=80)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
