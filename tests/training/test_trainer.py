import shutil
from dataclasses import replace

import pytest
import torch
from support import read_metrics, train_tiny_model

import rcnn
from rcnn.models.detector import Detector


def test_each_epoch_is_logged_and_the_best_model_is_kept(trained_model, squares_directory):
    records = read_metrics(trained_model.folder)
    assert [record["epoch"] for record in records] == list(range(1, 26))
    assert records[-1]["loss"] < records[0]["loss"]
    scores = [record["ap"] for record in records if "ap" in record]
    assert len(scores) > 5
    assert rcnn.evaluate(trained_model, squares_directory, split="val").ap == pytest.approx(max(scores))


@pytest.mark.parametrize("model", ["small", "sppnet"])
def test_images_that_become_unreadable_are_named_once(squares_directory, tmp_path, call_before_step, capsys, model):
    dataset = rcnn.read_dataset(shutil.copytree(squares_directory, tmp_path / "data"))
    deleted_path, emptied_path = dataset.split("train")[0].path, dataset.split("val")[0].path
    call_before_step(1, lambda: (deleted_path.unlink(), emptied_path.write_bytes(b"")))
    train_tiny_model(dataset, tmp_path / "run", model, {"train.cache_megabytes": 0}, epochs=2, val=None)
    stderr = capsys.readouterr().err
    assert [stderr.count(f"Skipping {path}") for path in (deleted_path, emptied_path)] == [1, 1]


def test_divergence_names_the_images_and_keeps_the_last_finite_weights(
    squares_directory, tmp_path, monkeypatch, call_before_step, capsys
):
    compute_losses = Detector.compute_losses

    def compute_nan_losses(*arguments):
        return [replace(term, total=term.total * torch.nan) for term in compute_losses(*arguments)]

    call_before_step(3, lambda: monkeypatch.setattr(Detector, "compute_losses", compute_nan_losses))
    with pytest.raises(rcnn.RcnnError, match="diverged"):
        train_tiny_model(squares_directory, tmp_path, epochs=5)
    assert "train0.png" in capsys.readouterr().err
    assert rcnn.load(tmp_path).detector.box_stages[0].box_regressor.bias.any()


def test_out_of_memory_error_names_the_settings_to_change(squares_directory, tmp_path, call_before_step):
    call_before_step(1, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(rcnn.RcnnError, match=r"out of memory.*train\.accumulate"):
        train_tiny_model(squares_directory, tmp_path)


def test_tensorboard_receives_the_metrics(squares_directory, tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_tiny_model(squares_directory, tmp_path, overrides={"train.tensorboard": True}, epochs=2, val=None)
    events = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("training/loss")
    assert [event.value for event in events] == pytest.approx([record["loss"] for record in read_metrics(tmp_path)])
