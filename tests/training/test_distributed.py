"""Two real processes on the loopback interface, compared with one."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_identical,
    build_set_options,
    build_tiny_settings,
    read_metrics,
    start_python,
    train_tiny_model,
    wait_for_process,
)

import rcnn
from rcnn.models.build import build_detector

TORCHRUN = ("-m", "torch.distributed.run")
TWO_LOCAL_RANKS = (*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
# With plain SGD, an update is proportional to its gradient. Crops that fill their batch give all batches one size.
SGD_SETTINGS = {"train.optimizer": "sgd", "train.warmup": 0, "train.clip_norm": 1e6, "train.lr": 0.01, "train.crop": 64}
SGD_SETTINGS["train.mixed_precision"] = False  # or each rank would round its own share of the gradient


def build_train_command(data, output_directory, settings, *options):
    return ["-m", "rcnn", "train", data, "--out", output_directory, *build_set_options(settings), *options]


def test_two_nodes_take_the_step_of_one_process(squares_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # Half of the images are empty, so that the ranks' counts of positives differ.
    dataset = rcnn.read_dataset(squares_directory, split="train").subset([0, 7, 15, 1])
    data_directory, settings = (
        rcnn.data.write_dataset(dataset, tmp_path / "data", "coco"),
        build_tiny_settings(**SGD_SETTINGS),
    )
    nodes = [
        start_python(
            *TORCHRUN, "--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}",
            *build_train_command(data_directory, tmp_path / f"node{rank}", settings, "--epochs", 1, "--val", "none"),
        )
        for rank in range(2)
    ]  # fmt: skip
    (main_stdout, _), (other_stdout, other_stderr) = map(wait_for_process, nodes)
    assert (main_stdout.strip(), other_stdout) == (str(tmp_path / "node0"), "")
    assert "epoch" not in other_stderr
    assert not (tmp_path / "node1").exists()

    reference = train_tiny_model(data_directory, tmp_path / "single", overrides=SGD_SETTINGS)
    torch.manual_seed(0)
    initial, actual = build_detector(reference.config, 2).state_dict(), load_file(tmp_path / "node0/model.safetensors")
    for name, expected in reference.detector.state_dict().items():
        update_norm = (expected - initial[name]).norm()
        assert (actual[name] - expected).norm() <= 1e-3 * update_norm + 1e-6, name
    name = "proposal_generator.convs.0.weight"
    assert 1e-3 < (actual[name] - initial[name]).norm() < 0.5 * initial[name].norm()


def test_each_image_is_scored_and_predicted_once(trained_model, squares_directory, tmp_path):
    command = "-m", "rcnn", "evaluate", trained_model.folder, squares_directory, "--json"
    stdout, _ = wait_for_process(start_python(*TWO_LOCAL_RANKS, *command))
    assert stdout == wait_for_process(start_python(*command))[0]

    (tmp_path / "bad.png").touch()
    paths = [str(sample.path) for sample in rcnn.read_dataset(squares_directory)[:4]]
    sources = paths[0], tmp_path / "bad.png", *paths[1:]
    options = "--json", "--out", tmp_path / "out", "--devices", 2
    stdout, stderr = wait_for_process(
        start_python("-m", "rcnn", "predict", trained_model.folder, *sources, *options), 1
    )
    assert [json.loads(line)["image"] for line in stdout.splitlines()] == paths
    assert (tmp_path / "out/detections.jsonl").read_text() == stdout
    assert stderr.count("bad.png") == 1
    assert "Traceback" not in stderr


@pytest.mark.parametrize(("model", "overrides"), [("sppnet", {}), ("faster-rcnn", {"schedule": "alternating"})])
def test_ranks_share_the_time_budget_of_several_phases(squares_directory, tmp_path, model, overrides):
    """With one image per rank, some steps give a rank only an empty image."""
    options = "--model", model, "--minutes", 0.3, "--devices", 2
    command = build_train_command(squares_directory, tmp_path, build_tiny_settings(model, **overrides), *options)
    _, stderr = wait_for_process(start_python(*command))
    assert stderr.count("Done in") == 1
    assert "ap" in read_metrics(tmp_path)[-1]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_run_recovers_from_a_killed_rank(squares_directory, tmp_path):
    settings = build_tiny_settings(**{"train.checkpoint_seconds": 0})

    def start_ranks(directory):
        command = build_train_command(squares_directory, directory, settings, "--epochs", 6)
        return start_python(*TWO_LOCAL_RANKS, "--max-restarts=2", *command)

    assert "Resuming" not in wait_for_process(start_ranks(tmp_path / "uninterrupted"))[1]
    launcher = start_ranks(tmp_path / "killed")
    while not (tmp_path / "killed/model.safetensors").exists() and launcher.poll() is None:
        time.sleep(0.01)
    rank_pids = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(rank_pids[-1]), signal.SIGKILL)
    assert "Resuming" in wait_for_process(launcher)[1]
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in ("killed", "uninterrupted")))
