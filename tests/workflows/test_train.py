import shutil
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from support import CLASS_COLOURS, assert_identical, read_metrics, train_tiny_model, write_squares

import rcnn
from rcnn.evaluation import compute_image_digests
from rcnn.structures.intensity import IntensityMapping


def test_settings_argument_overrides_the_config_file(squares_directory, tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nflip = false\ncrop = 64\n")
    config = train_tiny_model(squares_directory, tmp_path / "run", epochs=0.1, config=tmp_path / "a.toml").config
    assert (config.train.flip, config.train.crop) == (False, 96)


def test_fine_tuning_starts_from_the_trained_weights(trained_model, tmp_path):
    data_directory = write_squares(tmp_path / "data", {"train": 4, "test": 6}, "yolo", seed=1)
    reordered = rcnn.read_dataset(data_directory).with_classes(["new", *reversed(CLASS_COLOURS)])
    model = rcnn.train(reordered, model=trained_model.folder, epochs=1, val="none", out=tmp_path / "run")
    assert model.classes[0] == "new"
    assert rcnn.evaluate(model, data_directory).ap50 > 0.6
    assert set(model.metadata.training_image_digests) > set(trained_model.metadata.training_image_digests)


def test_fine_tuning_names_the_kept_added_and_dropped_classes_before_training(
    trained_model, squares_directory, tmp_path, call_before_step, capsys
):
    dataset = replace(rcnn.read_dataset(squares_directory), classes=("red", "navy"))
    messages = []
    call_before_step(1, lambda: messages.append(" ".join(capsys.readouterr().err.split())))
    rcnn.train(dataset, model=trained_model.folder, epochs=0.1, val="none", out=tmp_path)
    assert "Classes kept: red. Classes added: navy. Classes dropped: <b>blue</b> & [é]." in messages[0]
    assert "To keep one" in messages[0]


def test_model_records_its_training_images_and_is_scored_on_the_others(tmp_path):
    dataset = rcnn.read_dataset(write_squares(tmp_path / "data", {"all": 20}))
    train_tiny_model(dataset, tmp_path / "run", epochs=0.1, val=None)
    metadata = rcnn.load(tmp_path / "run").metadata
    training_count = len(metadata.training_image_digests)
    assert training_count == 17  # `train.validation_share` is 0.15
    assert set(metadata.training_image_digests) < set(compute_image_digests(dataset.paths))
    assert metadata.training_image_sizes == ((128, 96, training_count),)
    assert metadata.intensity_mapping == IntensityMapping()

    copied_directory = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    evaluation = rcnn.evaluate(tmp_path / "run", copied_directory)
    assert (evaluation.images, evaluation.excluded_images, evaluation.training_images) == (3, training_count, 0)


def test_narrow_16_bit_images_train_and_predict_through_one_mapping(squares_directory, tmp_path):
    """Values from 30,000 to 30,510 must give the model, and the detections, that their 8-bit originals give."""
    datasets, models = {}, {}
    for depth in (8, 16):
        datasets[depth] = rcnn.read_dataset(shutil.copytree(squares_directory, tmp_path / f"data{depth}"))
        for index, path in enumerate(datasets[depth].paths):
            pixels = np.array(Image.open(path))[..., 0]
            if index % 2:  # half of the images span the whole range, so scaling each by its own would differ
                pixels[:4], pixels[-4:] = 0, 255
            Image.fromarray(pixels if depth == 8 else 30_000 + 2 * pixels.astype(np.uint16)).save(path)
        train_tiny_model(datasets[depth], tmp_path / f"run{depth}", val=None)
        models[depth] = rcnn.load(tmp_path / f"run{depth}", "cpu")
    assert models[16].metadata.intensity_mapping == IntensityMapping(30_000, 30_510)
    assert_identical(models[16].detector.state_dict(), models[8].detector.state_dict())
    assert read_metrics(tmp_path / "run16") == read_metrics(tmp_path / "run8")
    actual, expected = (models[depth].predict(datasets[depth][0].path, threshold=0) for depth in (16, 8))
    assert len(expected) > 0
    assert_identical((actual.boxes, actual.scores), (expected.boxes, expected.scores))


def test_training_leaves_the_callers_random_state_unchanged(squares_directory, tmp_path):
    expected = torch.get_rng_state()
    train_tiny_model(squares_directory, tmp_path, epochs=0.1, val=None, device=None)
    assert torch.equal(torch.get_rng_state(), expected)
