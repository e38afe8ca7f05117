"""Messages and progress bars, on standard error. Markup is off, because text may contain users' file names."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rcnn.process_group import is_main_process

console = Console(quiet=not is_main_process(), stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    console.print(message)


def create_progress_bar() -> Progress:
    """Return a progress bar that is shown only on a terminal, and erased on exit."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=console.quiet or not console.is_terminal,
    )


@contextmanager
def silence_loggers(*names: str) -> Iterator[None]:
    """Raise the level of the named loggers to ERROR, and restore their levels on exit. The root logger's name is "".

    Import a library before entering this scope: many set the level of their logger on import.
    """
    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.ERROR))
        if "" in names:  # `logging.warning` installs a permanent handler if the root logger has none
            logging.root.addHandler(handler := logging.NullHandler())
            stack.callback(logging.root.removeHandler, handler)
        yield
