import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys
from rcnn.cli.startup import pause_garbage_collection, skip_interpreter_teardown
with skip_interpreter_teardown():
    with pause_garbage_collection():
        atexit.register(print, "handler", end="")
    print("buffered", end=" ")
    {statement}
"""


@pytest.mark.parametrize(
    ("statement", "expected_status"), [("sys.exit(0)", 0), ("sys.exit(3)", 3), ("sys.exit('error')", 1), ("1 / 0", 1)]
)
def test_exit_keeps_the_status_the_output_and_the_handlers(statement, expected_status, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", SCRIPT.format(statement=statement)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (expected_status, "buffered handler")
