import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rcnn

SCRIPT = """
import importlib, pkgutil
import numpy as np
import rcnn.kernels
from rcnn.kernels.nms import compute_nms

for module in pkgutil.iter_modules(rcnn.kernels.__path__):
    importlib.import_module(f"rcnn.kernels.{module.name}")
boxes = np.float32([[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]])
print(compute_nms(boxes, np.zeros(3, int), np.arange(3), 0.5, 3).tolist())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="HOME does not set the cache directory on Windows")
@pytest.mark.parametrize("is_home_writable", [False, True])
def test_kernels_run_from_read_only_package(tmp_path, is_home_writable):
    """Permissions do not restrict root, so a regular file at the path of each cache directory makes it unwritable."""
    package, home, temporary_directory = tmp_path / "rcnn", tmp_path / "home", tmp_path / "tmp"
    shutil.copytree(Path(rcnn.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "__pycache__").touch()
    temporary_directory.mkdir()
    if not is_home_writable:
        home.touch()
    environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(temporary_directory)}
    environment.pop("NUMBA_CACHE_DIR", None)
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True)
    assert (result.stdout.strip(), result.stderr) == (b"[0, 2]", b"")
    cache_files = list(tmp_path.rglob("*.nbc"))
    assert len(cache_files) == int(is_home_writable)
    assert all(path.is_relative_to(home) for path in cache_files)
