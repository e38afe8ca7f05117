import pytest
from support import train_tiny_model

from rcnn import RcnnError
from rcnn.training.run_directory import lock_run_directory


def test_two_runs_cannot_share_a_directory(squares_directory, tmp_path):
    with lock_run_directory(tmp_path, resume=False), pytest.raises(RcnnError, match="another run is using it"):
        train_tiny_model(squares_directory, tmp_path, resume=True)


def test_existing_files_are_never_overwritten(trained_model, squares_directory, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    for directory in (trained_model.folder, tmp_path):
        expected = {path: path.read_bytes() for path in directory.iterdir()}
        with pytest.raises(RcnnError, match=r"earlier run|already exists"):
            train_tiny_model(squares_directory, directory)
        assert {path: path.read_bytes() for path in directory.iterdir()} == expected
