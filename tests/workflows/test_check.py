import json
from pathlib import Path

import numpy as np
import pytest
from data.label_builders import build_voc, write_file, write_image
from PIL import Image

from rcnn.cli import data as cli
from rcnn.errors import RcnnError
from rcnn.workflows.check import check


@pytest.fixture
def directory(tmp_path):
    write_image(tmp_path / "data/a.jpg")
    write_file(
        tmp_path / "data/a.xml",
        build_voc([("[red]cat\u202e", 10, 20, 50, 60), ("dog", 5, 5, 5, 9), ("dog", 0, 0, 4, 4)]),
    )
    return tmp_path / "data"


def test_a_problem_has_its_file_location_action_and_remedy(directory, capsys):
    cli.check(directory)
    output = capsys.readouterr().out
    assert "1 x box of no area. Training drops the box. Fix: redraw or delete it.\n" in output
    assert "    a.xml: object 2: (5, 5, 5, 9)" in output
    assert "[red]cat\\u202e" in output


def test_json_has_statistics_and_problems(directory, capsys):
    cli.check(directory, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["images"], result["boxes"], result["classes"]) == (1, 2, {"[red]cat\u202e": 1, "dog": 1})
    assert result["box_size"] == {"min": 4, "median": 22, "max": 40, "small": 1, "medium": 1, "large": 0}
    assert [(problem["kind"], problem["location"]) for problem in result["problems"]] == [("box-empty", "object 2")]


def test_the_command_fails_where_training_would(directory, capsys):
    (directory / "a.jpg").unlink()
    with pytest.raises(RcnnError, match="1 of 1 images"):
        cli.check(directory)
    assert "image not found" in capsys.readouterr().out


def test_the_contact_sheet_has_the_boxes_aligned_and_replaces_nothing(directory, tmp_path):
    check(directory, sheet=tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        is_coloured = np.ptp(np.asarray(sheet)[8:, 8:], axis=2) > 30
    ys, xs = np.nonzero(is_coloured[150:])
    np.testing.assert_allclose([xs.min(), xs.max(), 150 + ys.max()], np.array([10, 50, 60]) * 4.8, atol=4)
    with pytest.raises(RcnnError, match="already exists"):
        check(directory, sheet=directory / "a.jpg")


@pytest.fixture
def messy_directory(tmp_path):
    """100 classes, and 20 problems each of five kinds."""
    for index in range(20):
        valid_objects = [(f"class{5 * index + offset}", 10, 10, 50, 50) for offset in range(5)]
        invalid_boxes = [(5, 5, 5, 9), (9, 9, 1, 1), (90, 0, 102, 9), (500, 500, 600, 600), (10, 10, 50, 50)]
        objects = valid_objects + [(f"class{5 * index}", *box) for box in invalid_boxes]
        write_file(tmp_path / f"messy/{index}.xml", build_voc(objects))
        write_image(tmp_path / f"messy/{index}.jpg")
    return tmp_path / "messy"


def test_many_problems_fit_one_screen_and_a_file_has_them_all(messy_directory, capsys):
    files_before = set(messy_directory.iterdir())
    cli.check(messy_directory)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 50
    heading_indices = [index for index, line in enumerate(lines) if line.startswith("20 x ")]
    assert np.diff(heading_indices).tolist() == [4] * 4  # three examples each
    assert lines[heading_indices[0]].startswith("20 x box of no area")
    assert lines[heading_indices[-1]].startswith("20 x box given twice")
    problem_list = Path(lines[-1].removeprefix("All 100 problems are listed in ")).read_text()
    assert problem_list.count(f"  {messy_directory}/") == 100
    assert set(messy_directory.iterdir()) == files_before


def test_the_problem_list_replaces_nothing_and_stays_outside_the_data(messy_directory, tmp_path):
    report = check(messy_directory, out=tmp_path / "problems.txt")
    assert len(report.to_dict()["problems"]) == (tmp_path / "problems.txt").read_text().count("\n  ") == 100
    for path, cause in {"problems.txt": "already exists", "messy/problems.txt": "inside the data set"}.items():
        with pytest.raises(RcnnError, match=cause):
            check(messy_directory, out=tmp_path / path)


def test_an_unwritable_cache_does_not_fail_the_check(messy_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RCNN_CACHE", str(write_file(tmp_path / "file", "")))
    cli.check(messy_directory)
    assert "listed in the output of --json or --out FILE" in capsys.readouterr().out
