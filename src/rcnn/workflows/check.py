"""`rcnn check`: the statistics and problems of a data set."""

import hashlib
from pathlib import Path

from rcnn.data import Report, check_dataset, read_dataset
from rcnn.errors import RcnnError
from rcnn.reports.contact_sheet import render_contact_sheet, validate_sheet_path
from rcnn.storage.files import PathLike, check_new_file, get_cache_directory, write_atomically, write_text


def check(
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    format: str | None = None,
    sheet: PathLike | None = None,
    out: PathLike | None = None,
) -> Report:
    """Check labels and images as `train` would, and look for leaks between splits.

    `sheet` is a new image file for a contact sheet of labelled images, and `out` a new text file for all problems.
    """
    if sheet is not None:
        validate_sheet_path(Path(sheet))
    if out is not None:
        check_new_file(Path(out))
        if Path(out).resolve().is_relative_to(Path(data).resolve()):  # a text file there could be read as labels
            raise RcnnError(f"{out}: is inside the data set {data}. Choose a path outside it.")
    report = check_dataset(read_dataset(data, split=split, images=images, format=format))
    if out is not None:
        write_text(Path(out), report.format_all_problems())
    if sheet is not None:
        with write_atomically(Path(sheet)) as temporary_path:
            render_contact_sheet(report).save(temporary_path, quality=90)
    return report


def cache_problem_list(report: Report) -> Path:
    """Write all problems to the cache directory, under a name derived from the content, and return the path."""
    text = report.format_all_problems()
    path = get_cache_directory("checks") / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
    write_text(path, text)
    return path
