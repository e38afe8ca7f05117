"""The checksum of model files and checkpoints."""

import re
import signal

import pytest
from support import train_tiny_model

import rcnn
from rcnn.training.checkpoint import CHECKPOINT_FILE


def zero_last_200_kilobytes(contents):
    contents[-200_000:] = bytes(200_000)


def flip_tensor_byte(contents):
    contents[len(contents) // 2] ^= 1


def change_setting(contents):
    """The header remains valid JSON."""
    contents[contents.index(b"0.006") + 4] = ord("7")


def change_checksum(contents):
    offset = re.search(rb'"checksum":"', contents).end()
    contents[offset] = ord("1" if contents[offset] == ord("0") else "0")


@pytest.mark.parametrize("file_name", ["model.safetensors", CHECKPOINT_FILE])
def test_corrupted_file_is_rejected_by_name(squares_directory, tmp_path, call_before_step, file_name):
    call_before_step(1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(squares_directory, tmp_path)
    path = tmp_path / file_name
    original = path.read_bytes()

    def open_file():
        return (
            train_tiny_model(squares_directory, tmp_path, resume=True)
            if file_name == CHECKPOINT_FILE
            else rcnn.load(path)
        )

    for corrupt in (zero_last_200_kilobytes, flip_tensor_byte, change_setting, change_checksum):
        corrupt(contents := bytearray(original))
        path.write_bytes(contents)
        with pytest.raises(rcnn.RcnnError, match=rf"^{re.escape(str(path))}: is damaged.*checksum.*$"):
            open_file()
        assert path.read_bytes() == contents
    path.write_bytes(original)
    assert open_file().classes
