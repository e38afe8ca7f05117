"""The start-up and exit times of the commands that import torch."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Do not collect within the scope, and exempt the objects that exist at its end from later collections.

    Importing torch creates many objects that live until exit, and the collector would traverse them repeatedly.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton's bindings report the objects that outlive the interpreter as leaks


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """If the scope succeeds, end the process after its threads and exit handlers, without freeing every object."""
    atexit.register(_exit_immediately)  # handlers run in reverse order, so this follows those of the scope
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            atexit.unregister(_exit_immediately)
        raise


def _exit_immediately() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
