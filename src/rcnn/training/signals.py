"""SIGINT and SIGTERM. The training loop finishes its step and saves a checkpoint; all other work stops at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


def raise_for_signal(signal_number: int) -> NoReturn:
    """Raise `KeyboardInterrupt` for SIGINT, and otherwise exit with the status that shells expect."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


class SignalHandler:
    def __init__(self) -> None:
        self.pending_signal = 0
        self._is_deferring = False

    @contextmanager
    def install(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """In this block a signal only sets `pending_signal`, except for a second SIGINT."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        is_second_interrupt = self.pending_signal == signal_number == signal.SIGINT
        self.pending_signal = int(signal_number)
        if is_second_interrupt or not self._is_deferring:
            raise_for_signal(signal_number)
