import itertools
import multiprocessing
import random
import resource
import signal
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import assert_identical, build_tiny_settings, read_metrics, train_tiny_model

import rcnn
from rcnn.training import checkpoint
from rcnn.training.checkpoint import CHECKPOINT_FILE

CHECKPOINT_EVERY_STEP = {"train.checkpoint_seconds": 0}


def assert_same_run(directory, expected_directory):
    assert_identical(load_file(directory / "model.safetensors"), load_file(expected_directory / "model.safetensors"))
    assert read_metrics(directory) == read_metrics(expected_directory)
    assert {path.name for path in directory.iterdir()} == {path.name for path in expected_directory.iterdir()}


def get_checkpoint_time(directory):
    path = directory / CHECKPOINT_FILE
    return path.stat().st_mtime_ns if path.exists() else None


@pytest.fixture(scope="module")
def start_training():
    """Return a function that calls `rcnn.train` in a new process, forked from a server that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rcnn.workflows.train", "rcnn.training.linear_models", "timm"])

    def start_training(data, **options):
        process = context.Process(target=rcnn.train, args=[data], kwargs=options | {"resume": True, "device": "cpu"})
        process.start()
        return process

    return start_training


@pytest.mark.parametrize(
    ("model", "overrides", "epochs", "kill_count"),
    [("small", {}, 14, 20), ("faster-rcnn", {"schedule": "alternating"}, 1, 6), ("sppnet", {}, 6, 6)],
)
def test_kills_at_random_times_change_nothing(
    start_training, squares_directory, tmp_path, model, overrides, epochs, kill_count
):
    options = {
        "model": model,
        "epochs": epochs,
        "settings": build_tiny_settings(model, **overrides, **CHECKPOINT_EVERY_STEP),
    }
    rng, directory = random.Random(0), tmp_path / "killed"
    start_training(squares_directory, out=tmp_path / "uninterrupted", **options).join()
    for kill_index in range(kill_count):
        previous_time = get_checkpoint_time(directory)
        process = start_training(squares_directory, out=directory, **options)
        if kill_index == 0:  # as the directory is created
            while process.is_alive() and not directory.exists():
                time.sleep(0.001)
        else:  # at a random time after the next checkpoint
            while process.is_alive() and get_checkpoint_time(directory) == previous_time:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
    start_training(squares_directory, out=directory, **options).join()
    assert_same_run(directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("model", "overrides", "last_checkpoint"),
    [
        ("small", {}, 7),
        ("faster-rcnn", {"schedule": "alternating", "train.batch_size": 4, "head.dropout": 0.3}, 17),
        ("rcnn", {"train.optimizer": "sgd"}, 4),
    ],
)
def test_resumed_run_ends_with_the_same_weights(
    squares_directory, tmp_path, monkeypatch, model, overrides, last_checkpoint
):
    train_tiny_model(squares_directory, tmp_path / "uninterrupted", model, overrides, epochs=2)
    directory, write_checkpoint, checkpoint_numbers = (
        tmp_path / "resumed",
        checkpoint.write_checkpoint,
        itertools.count(1),
    )

    def write_and_interrupt(*arguments):
        write_checkpoint(*arguments)
        if next(checkpoint_numbers) == last_checkpoint:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "write_checkpoint", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(squares_directory, directory, model, overrides | CHECKPOINT_EVERY_STEP, epochs=2)
    with pytest.raises(rcnn.RcnnError, match=r"train\.epochs was 2\.0, is 3\.0"):
        train_tiny_model(squares_directory, directory, model, overrides, epochs=3, resume=True)
    train_tiny_model(squares_directory, directory, model, overrides, epochs=2, resume=True)
    assert_same_run(directory, tmp_path / "uninterrupted")


@pytest.mark.usefixtures("fake_clock")
def test_timed_run_resumes_with_the_remaining_time(squares_directory, tmp_path, call_before_step):
    call_before_step(30, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(squares_directory, tmp_path, minutes=1)
    train_tiny_model(squares_directory, tmp_path, minutes=1, resume=True)
    seconds = [record["seconds"] for record in read_metrics(tmp_path, with_seconds=True)]
    assert seconds == sorted(seconds)
    assert 50 < seconds[-1] <= 60


def test_full_disk_keeps_the_last_checkpoint(squares_directory, tmp_path, call_before_step):
    directory, options = tmp_path / "resumed", {"epochs": 2, "val": None, "resume": True}
    train_tiny_model(squares_directory, tmp_path / "uninterrupted", **options)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    call_before_step(4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, hard_limit)))
    try:
        with pytest.raises(rcnn.RcnnError, match=r"checkpoint\.safetensors: cannot be written"):
            train_tiny_model(squares_directory, directory, overrides=CHECKPOINT_EVERY_STEP, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert load_file(directory / CHECKPOINT_FILE)
    train_tiny_model(squares_directory, directory, **options)
    assert_same_run(directory, tmp_path / "uninterrupted")


def test_changed_data_is_rejected(squares_directory, tmp_path):
    dataset = rcnn.read_dataset(squares_directory)
    train_tiny_model(dataset, tmp_path, epochs=0.2, val=None)
    changed_dataset = dataset.subset([Path(path).name != "train0.png" for path in dataset.paths])
    with pytest.raises(rcnn.RcnnError, match=r"training data was 24 images .*, is 23 images"):
        train_tiny_model(changed_dataset, tmp_path, epochs=0.2, val=None, resume=True)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the memory maps from /proc")
def test_resumed_run_never_replaces_a_memory_mapped_file(squares_directory, tmp_path, monkeypatch, call_before_step):
    """Windows forbids that. The second phase of alternating training also restores proposals."""
    overrides = {"schedule": "alternating", "train.batch_size": 8} | CHECKPOINT_EVERY_STEP
    call_before_step(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(squares_directory, tmp_path, "faster-rcnn", overrides)
    assert "proposals/0" in load_file(tmp_path / CHECKPOINT_FILE)
    replace_path, replaced_names = Path.replace, set()

    def check_and_replace(source, target):
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        replaced_names.add(target.name)
        return replace_path(source, target)

    monkeypatch.setattr(Path, "replace", check_and_replace)
    train_tiny_model(squares_directory, tmp_path, "faster-rcnn", overrides, resume=True)
    assert {CHECKPOINT_FILE, "model.safetensors"} <= replaced_names
