"""Training through CUDA graphs, and the faults that users of other detectors report on GPUs."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import build_tiny_settings
from torch.testing import assert_close

import rcnn
from rcnn.data import Dataset, Sample, build_ground_truth
from rcnn.training.train_step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def train_weights(data, directory, model="small", epochs=3, device="cuda", **settings):
    settings = build_tiny_settings(model, **settings)
    rcnn.train(
        data, model=model, epochs=epochs, val="none", out=directory, resume=True, settings=settings, device=device
    )
    return load_file(directory / "model.safetensors")


def interrupt_at_step(monkeypatch, step):
    run_step, calls = TrainStep.__call__, []

    def count_and_run(*arguments):
        calls.append(None)
        if len(calls) == step:
            signal.raise_signal(signal.SIGINT)
        return run_step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", count_and_run)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("small", {}), ("small", {"train.accumulate": 2}), ("faster-rcnn", {"pooler": "align", "train.optimizer": "sgd"})],
)
def test_replays_equal_eager_steps(squares_directory, tmp_path, monkeypatch, capsys, model, settings):
    replayed = train_weights(squares_directory, tmp_path / "replayed", model, **settings)
    assert "graphs are off" not in capsys.readouterr().err
    monkeypatch.setattr("rcnn.ops.graphs.uses_triton", lambda device: False)
    assert_close(replayed, train_weights(squares_directory, tmp_path / "eager", model, **settings), rtol=0, atol=0)


def test_two_runs_of_one_seed_give_the_same_weights(squares_directory, tmp_path):
    assert_close(*(train_weights(squares_directory, tmp_path / name, epochs=8) for name in "ab"), rtol=0, atol=0)


def test_a_resumed_run_equals_an_uninterrupted_one(squares_directory, tmp_path, monkeypatch):
    expected = train_weights(squares_directory, tmp_path / "whole")
    interrupt_at_step(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        train_weights(squares_directory, tmp_path / "interrupted")
    assert_close(train_weights(squares_directory, tmp_path / "interrupted"), expected, rtol=0, atol=0)


def test_a_run_begun_on_a_gpu_resumes_on_a_cpu(squares_directory, tmp_path, monkeypatch, capsys):
    interrupt_at_step(monkeypatch, 100)
    with pytest.raises(KeyboardInterrupt):
        train_weights(squares_directory, tmp_path, epochs=25)
    train_weights(squares_directory, tmp_path, epochs=25, device="cpu")
    assert "Resuming" in capsys.readouterr().err
    assert rcnn.evaluate(tmp_path, squares_directory, device="cpu").ap50 > 0.6


def test_a_non_finite_step_changes_no_weight(squares_directory, tmp_path, monkeypatch):
    run_step, snapshots = TrainStep.__call__, []

    def corrupt_fifth_batch(self, micro_batches, rate_factor):
        if len(snapshots) == 4:
            micro_batches[0].images.pixels.fill_(float("nan"))
        output = run_step(self, micro_batches, rate_factor)
        snapshots.append([tensor.clone() for tensor in (*self.detector.parameters(), *self.optimizer.state.values())])
        return output

    monkeypatch.setattr(TrainStep, "__call__", corrupt_fifth_batch)
    train_weights(squares_directory, tmp_path, epochs=1)
    assert_close(snapshots[4], snapshots[3], rtol=0, atol=0)
    assert not torch.equal(snapshots[5][-1], snapshots[4][-1])


def test_float16_training_learns(squares_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
    train_weights(squares_directory, tmp_path, epochs=25)
    assert rcnn.evaluate(tmp_path, squares_directory).ap50 > 0.6


def test_dense_images_train_and_predict_in_bounded_memory(tmp_path):
    corners = np.indices((67, 67)).reshape(2, -1).T * 15.0
    instances = build_ground_truth(np.hstack([corners, corners + 12]), np.zeros(len(corners), int))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)).save(tmp_path / "dense.png")
    dataset = Dataset.from_samples([Sample(tmp_path / "dense.png", "dense.png", 0, 1024, 1024, instances)], ["cell"])
    sizes = {"input.short_side": 1024, "input.long_side": 1024, "train.crop": 0, "train.batch_size": 4}
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    train_weights(dataset, tmp_path / "run", epochs=12, **sizes)
    assert torch.cuda.max_memory_allocated() - allocated_bytes < 4 * 2**30


# NCCL refuses two ranks on one GPU, so these use Gloo. The graphs call either between their segments.
RANK_PROGRAM = """
import json, sys, torch, rcnn
torch.distributed.init_process_group("gloo")
rcnn.train(sys.argv[1], epochs=1, val="none", out=sys.argv[2], settings=json.loads(sys.argv[3]), device="cuda:0")
"""


def test_two_ranks_replay_the_steps_of_one_process(squares_directory, tmp_path):
    settings = {"train.optimizer": "sgd", "train.lr": 0.001, "train.crop": 64, "train.mixed_precision": False}
    (program := tmp_path / "rank.py").write_text(RANK_PROGRAM)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = [program, squares_directory, tmp_path / "ranks", json.dumps(build_tiny_settings(**settings))]
    subprocess.run([*launcher, *arguments], check=True, timeout=300, env=os.environ | {"OMP_NUM_THREADS": "1"})
    initial = train_weights(squares_directory, tmp_path / "initial", epochs=0.01, **settings)
    expected = train_weights(squares_directory, tmp_path / "alone", epochs=1, **settings)
    actual = load_file(tmp_path / "ranks/model.safetensors")
    error = sum((actual[name] - expected[name]).square().sum() for name in expected) ** 0.5
    change = sum((expected[name] - initial[name]).square().sum() for name in expected) ** 0.5
    assert error < 0.2 * change  # TF32 rounding changes which anchors are selected
