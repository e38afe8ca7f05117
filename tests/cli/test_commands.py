import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from support import build_set_options, build_tiny_settings

import rcnn
from rcnn.cli.app import main


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """A function that runs `rcnn` in this process, and returns its exit status or message, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["rcnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "rcnn", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "train" in process.stdout
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not {"torch", "numpy", "numba"} & imported_modules


def test_train_then_evaluate(run_command, squares_directory):
    status, stdout, stderr = run_command(
        "train", squares_directory, "--epochs", 1, *build_set_options(build_tiny_settings())
    )
    assert (status, stdout.strip().replace("\\", "/")) == (0, "runs/squares")
    assert "split 'train'" in stderr
    status, stdout, stderr = run_command("evaluate", "runs/squares", squares_directory, "--json", "--proposals", 20)
    evaluation = json.loads(stdout)
    assert 0 <= evaluation["ap"] <= evaluation["ap50"] <= 1
    assert evaluation["proposals"]["boxes"] <= 20
    assert "split 'test'" in stderr
    assert "<b>blue</b> & [é]" in run_command("evaluate", "runs/squares", squares_directory, "--metric", "voc07")[1]


def test_predict_names_an_unreadable_file_and_processes_the_others(
    run_command, trained_model, squares_directory, tmp_path
):
    paths = [sample.path for sample in rcnn.read_dataset(squares_directory)[:2]]
    for directory, path in zip("ac", paths, strict=True):
        (tmp_path / "in" / directory).mkdir(parents=True)
        shutil.copy(path, tmp_path / "in" / directory / "same.png")
    (tmp_path / "in/b.jpg").write_text("not an image")
    status, stdout, stderr = run_command("predict", trained_model.folder, "in", "missing.jpg", "--json", "--out", "out")
    assert status == 1
    assert "b.jpg" in stderr
    assert "missing.jpg" in stderr
    expected_rows = [detections.to_dict()["detections"] for detections in trained_model.predict(paths)]
    assert [json.loads(line)["detections"] for line in stdout.splitlines()] == expected_rows
    assert (tmp_path / "out/detections.jsonl").read_text() == stdout
    for directory in "ac":
        with Image.open(tmp_path / "out/images" / directory / "same.png") as image:
            assert image.size == (128, 96)


def test_predicted_results_score_as_the_model_does(run_command, trained_model, squares_directory):
    paths = [sample.path for sample in rcnn.read_dataset(squares_directory, split="test")]
    assert run_command("predict", trained_model.folder, *paths)[0] == 0
    evaluation = json.loads(run_command("evaluate", "runs/predict/results.json", squares_directory, "--json")[1])
    assert evaluation["ap"] == pytest.approx(rcnn.evaluate(trained_model, squares_directory).ap, abs=1e-9)


def test_compare_prints_and_plots_all_five_models(run_command, squares_directory, tmp_path):
    settings = {"pretrained": False, "input.long_side": 128, "search.limit": 20, "pool.warp_size": 48}
    options = ["--backbone", "test_resnet", "--minutes", 0.02, "--json", *build_set_options(settings)]
    status, stdout, _ = run_command("compare", squares_directory, *options)
    systems = json.loads(stdout)["systems"]
    assert status == 0
    assert [system["model"] for system in systems] == ["rcnn", "sppnet", "fast-rcnn", "faster-rcnn", "small"]
    assert all(system["milliseconds"]["regions"] > 0 and 0 <= system["recall"] <= 1 for system in systems)
    with Image.open(tmp_path / "runs/compare/comparison.png") as plot:
        assert plot.width > 500


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere", "nowhere"),
        ("train DATA --model huge", "The names are small"),
        ("train DATA --minutes 1 --epochs 1", "not both"),
        ("train DATA --minutes 0", "above 0"),
        ("train DATA --set lr", "KEY=VALUE"),
        ("train DATA --config missing.toml", "missing.toml"),
        ("train DATA --device abacus", "abacus"),
        ("train DATA --resume", "need --out"),
        ("evaluate nowhere DATA", "no such file"),
        ("evaluate MODEL DATA --metric f1", "Choose from"),
        ("evaluate MODEL DATA --split dev", "no split named"),
        ("predict MODEL DATA --threshold 50", "from 0 to 1"),
        ("predict MODEL DATA --tile 5", "32 pixels or more"),
        ("predict MODEL DATA --font missing.ttf", "missing.ttf"),
        ("predict MODEL DATA --device abacus", "abacus"),
        ("predict MODEL DATA --resume", "needs --out"),
    ],
)
def test_invalid_input_gives_one_line_and_writes_nothing(
    run_command, trained_model, squares_directory, tmp_path, command, message
):
    placeholders = {"DATA": squares_directory, "MODEL": trained_model.folder}
    status, stdout, _ = run_command(*(placeholders.get(argument, argument) for argument in command.split()))
    assert message in status
    assert "\n" not in status
    assert not stdout
    assert not list(tmp_path.iterdir())
