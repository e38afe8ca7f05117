import signal

import pytest
from safetensors.torch import load_file
from support import build_set_options, build_tiny_settings, start_python, train_tiny_model, wait_for_process

import rcnn


@pytest.mark.parametrize(("signal_number", "model"), [(signal.SIGINT, "small"), (signal.SIGTERM, "sppnet")])
def test_signal_leaves_a_model_and_a_checkpoint(squares_directory, tmp_path, signal_number, model):
    options = ["--model", model, "--minutes", 30, "--val", "none", "--out", tmp_path]
    settings = build_tiny_settings(model, **{"train.warmup": 0})
    process = start_python("-m", "rcnn", "train", squares_directory, *options, *build_set_options(settings))
    next(line for line in process.stderr if "epoch 12" in line)
    process.send_signal(signal_number)
    stderr = process.stderr.read()
    wait_for_process(process, 128 + signal_number)
    assert f"--out {tmp_path} --resume" in stderr
    assert "Traceback" not in stderr
    assert "weights/box_stages.0.classifier.weight" in load_file(tmp_path / "checkpoint.safetensors")
    assert rcnn.evaluate(tmp_path, squares_directory).ap50 > 0.05


def test_interrupt_of_a_resumed_svm_phase_leaves_a_model(squares_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("rcnn.training.linear_models._fill_cache", lambda *_: signal.raise_signal(signal.SIGINT))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(squares_directory, tmp_path, "sppnet", epochs=0.3, resume=True)
        assert rcnn.load(tmp_path).detector.box_stages[0].svm.weight.any()
        (tmp_path / "model.safetensors").unlink()  # a kill would have left only the checkpoint
