"""The size threshold is lowered here, so that images of a few hundred pixels count as large."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import CLASS_COLOURS, build_tiny_config, build_tiny_settings, read_metrics, start_python, wait_for_process

import rcnn
from rcnn.data import Dataset, Sample, build_ground_truth, compute_content_hash, read_image_array
from rcnn.process_group import ProcessGroup
from rcnn.structures.intensity import IntensityMapping
from rcnn.training import large_images
from rcnn.training.budget import TimeBudget
from rcnn.training.large_images import TRAINING_LIMITS, WindowStore, plan_windows
from rcnn.training.trainer import Trainer

LOWERED_THRESHOLD = 200 * 200
WIDTH, HEIGHT = 640, 480
COLOURS = list(CLASS_COLOURS.values())
TRAINING_SCRIPT = f"""
import json, sys
import rcnn
from rcnn.training import large_images

large_images.MAX_ORDINARY_PIXELS = {LOWERED_THRESHOLD}
rcnn.train(sys.argv[1], epochs=2, out=sys.argv[2], settings=json.loads(sys.argv[3]), device="cpu")
"""


@pytest.fixture(autouse=True)
def lower_threshold(monkeypatch):
    monkeypatch.setattr(large_images, "MAX_ORDINARY_PIXELS", LOWERED_THRESHOLD)


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths that `WindowStore` has decoded, in order."""
    paths, open_decoder = [], large_images.open_decoder
    monkeypatch.setattr(large_images, "open_decoder", lambda path: paths.append(path) or open_decoder(path))
    return paths


def write_scenes(directory, image_count, suffix=".png", cell_side=80):
    """Write images with a red or a blue square in each cell of a grid."""
    rng, samples = np.random.default_rng(0), []
    for index in range(image_count):
        pixels, boxes, labels = rng.integers(100, 130, (HEIGHT, WIDTH, 3), np.uint8), [], []
        for row, column in np.ndindex(HEIGHT // cell_side, WIDTH // cell_side):
            side = int(cell_side * rng.uniform(0.35, 0.55))
            x, y = cell_side * np.array([column, row]) + rng.integers(cell_side - side, size=2)
            labels.append(rng.integers(2))
            boxes.append([x, y, x + side, y + side])
            pixels[y : y + side, x : x + side] = COLOURS[labels[-1]]
        path = directory / f"{'abcdefgh'[index]}{suffix}"
        Image.fromarray(pixels).save(path)
        samples.append(Sample(path, path.name, index, WIDTH, HEIGHT, build_ground_truth(boxes, labels)))
    return Dataset.from_samples(samples, list(CLASS_COLOURS))


def create_store(directory, tile, budget=None):
    config = build_tiny_config(**{"input.tile": tile})
    return WindowStore(directory, config, IntensityMapping(), budget or TimeBudget(), ProcessGroup())


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("tile", "cell_side"), [(128, 80), (400, 160), (0, 240)])
def test_window_labels_match_window_pixels(tmp_path, decoded_paths, suffix, tile, cell_side):
    dataset, store = write_scenes(tmp_path, 2, suffix, cell_side), create_store(tmp_path, tile)
    windows = store.replace_large_images(dataset, TRAINING_LIMITS)
    assert sorted(map(str, decoded_paths)) == dataset.paths
    assert (~windows.is_crowd).sum() >= len(dataset.boxes)
    assert windows.sizes.prod(1).max() < LOWERED_THRESHOLD
    for window in windows:
        pixels = read_image_array(window.path).astype(int)
        assert pixels.shape == (window.height, window.width, 3)
        for label, colour in enumerate(COLOURS):
            expected_mask = np.zeros(pixels.shape[:2], bool)
            for x1, y1, x2, y2 in window.boxes[window.labels == label].round().astype(int):
                expected_mask[y1:y2, x1:x2] = True
            mask = np.abs(pixels - colour).max(2) < 55
            assert (mask != expected_mask).sum() <= 0.12 * expected_mask.sum() + window.width  # the boundary pixels
    store.close()
    assert sorted(map(str, tmp_path.iterdir())) == dataset.paths


@pytest.mark.parametrize("tile", [0, 128, 400])
def test_model_input_has_the_original_object_scale(tmp_path, tile):
    config = build_tiny_config(**{"input.tile": tile})
    sample = Sample(tmp_path, "a", 0, WIDTH, HEIGHT, build_ground_truth([[10, 10, 50, 50]], [0]))
    window = plan_windows(sample, config, 1e9, TRAINING_LIMITS, tmp_path)[0].sample
    input_side = np.ptp(window.boxes[0, ::2]) * config.input.compute_scale([window.width, window.height])
    assert input_side == pytest.approx(40 * config.input.compute_scale([WIDTH, HEIGHT]), rel=0.01)


def test_byte_limit_keeps_a_rare_class_and_some_background(tmp_path):
    corners = np.random.default_rng(0).uniform(0, 19_000, (2000, 2))
    instances = build_ground_truth(np.hstack([corners, corners + 20]), [1] + [0] * 1999)
    sample, config = Sample(tmp_path, "a", 0, 20_000, 20_000, instances), build_tiny_config(**{"input.tile": 128})
    config, max_bytes = config.with_settings({"input.short_side": 128}), 40 * 3 * 128**2
    windows = [window.sample for window in plan_windows(sample, config, max_bytes, TRAINING_LIMITS, tmp_path)]
    assert [(window.width, window.height) for window in windows] == [(128, 128)] * 40
    assert sum(window.is_crowd.all() for window in windows) == 10
    assert any(1 in window.labels for window in windows)


def test_timed_run_decodes_only_the_images_that_fit_its_time_share(tmp_path, monkeypatch, decoded_paths, capsys):
    monkeypatch.setattr(TimeBudget, "elapsed", property(lambda _: 5.0 * len(decoded_paths)))  # 5 s per image
    dataset = write_scenes(tmp_path, 6)
    windows = create_store(tmp_path, 0, TimeBudget(minutes=1)).replace_large_images(dataset, TRAINING_LIMITS)
    assert len(decoded_paths) == len(windows) == 3  # a fourth would end after 30% of 60 s
    assert "Only 3 of the 6" in capsys.readouterr().err


def test_unreadable_image_is_named_and_ordinary_images_are_kept(tmp_path, capsys):
    dataset = write_scenes(tmp_path, 3)
    dataset[0].path.write_bytes(b"damaged")
    dataset = Dataset.from_samples([*dataset[:2], replace(dataset[2], width=100, height=100)], dataset.classes)
    windows = create_store(tmp_path, 0).replace_large_images(dataset, TRAINING_LIMITS)
    assert (windows.names, windows.paths[0]) == (["c.png", "b.png"], dataset.paths[2])
    assert "a.png" in capsys.readouterr().err


def test_write_error_names_the_file(tmp_path):
    dataset = write_scenes(tmp_path, 1)
    (tmp_path / ".windows").touch()
    with pytest.raises(rcnn.RcnnError, match=r"\.ppm: cannot be written"):
        create_store(tmp_path, 0).replace_large_images(dataset, TRAINING_LIMITS)


def test_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    hashed_files, file_digest = [], hashlib.file_digest
    monkeypatch.setattr("rcnn.data.images.files.MIN_MEMOIZED_BYTES", 0)
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: hashed_files.append(file) or file_digest(file, name))
    for content in (b"first", b"second"):
        (path := tmp_path / "a.png").write_bytes(content)
        assert compute_content_hash(path) == compute_content_hash(path) == hashlib.sha256(content).hexdigest()
    assert len(hashed_files) == 2


def test_model_learns_from_windows_and_describes_the_original_data(tmp_path, decoded_paths):
    dataset = write_scenes(tmp_path, 6)
    settings = build_tiny_settings(**{"input.tile": 128, "train.batch_size": 4})
    model = rcnn.train(dataset[:4], val=dataset[4:5], epochs=120, out=tmp_path / "run", settings=settings)
    assert len(decoded_paths) == 5
    assert read_metrics(model.folder)[-1]["step"] == 120  # an epoch is one crop of each original image
    assert model.metadata.training_image_sizes == ((WIDTH, HEIGHT, 4),)
    assert not (model.folder / ".windows").exists()
    assert rcnn.evaluate(model, dataset[5:]).ap50 > 0.6


def test_resumed_run_equals_an_uninterrupted_run(tmp_path, monkeypatch):
    dataset, log = write_scenes(tmp_path, 4), Trainer.log
    settings = build_tiny_settings(**{"input.tile": 128, "train.checkpoint_seconds": 0})

    def train_model(name):
        options = {"epochs": 6, "settings": settings, "device": "cpu", "resume": True}
        return rcnn.train(dataset, val="none", out=tmp_path / name, **options)

    def interrupt_in_epoch_4(trainer, **record):
        if record["epoch"] == 4:
            raise KeyboardInterrupt
        log(trainer, **record)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "log", interrupt_in_epoch_4)
        with pytest.raises(KeyboardInterrupt):
            train_model("resumed")
    assert train_model("resumed").compute_digest() == train_model("uninterrupted").compute_digest()


def test_two_ranks_share_the_windows(tmp_path):
    data_directory = rcnn.data.write_dataset(write_scenes(tmp_path, 3, cell_side=160), tmp_path / "data", "coco")
    (script_path := tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    settings = json.dumps(build_tiny_settings(**{"input.tile": 400}))
    _, stderr = wait_for_process(start_python(*torchrun, script_path, data_directory, tmp_path / "run", settings))
    assert "Using 8 of the 8 tiles of 2 large training images" in stderr
    assert "Skipping" not in stderr
    assert not (tmp_path / "run/.windows").exists()
