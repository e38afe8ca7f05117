"""Collective operations among the processes that torchrun started. The base class is a single process.

Every rank must make the same calls in the same order. Values travel as JSON, so each call names their type:
dataclasses, containers, `Path` and `np.ndarray` work. `training/distributed.py` supplies the transport.
"""

import io
import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rcnn.errors import RcnnError, capture_error


class ProcessGroup:
    rank = 0
    world_size = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone prints and writes."""
        return self.rank == 0

    def all_gather_bytes(self, payload: bytes) -> list[bytes]:
        return [payload]

    def all_reduce[Array](self, tensor: Array) -> Array:
        """Return the sum of `tensor` over all ranks."""
        return tensor

    def all_gather[Value](self, value: Value, value_type: Any) -> list[Value]:
        """Return each rank's `value`, in rank order. A `value` may be an `RcnnError` in place of a `value_type`."""
        if self.world_size == 1:
            return [value]
        message = (None, str(value)) if isinstance(value, RcnnError) else (value, None)
        # Unlike msgspec's encoder, `json` preserves NaN, infinity and the surrogates of undecodable file names.
        text = json.dumps(msgspec.to_builtins(message, enc_hook=_encode_extension))
        values: list[Any] = []
        for payload in self.all_gather_bytes(text.encode()):
            raw_value, error_text = json.loads(payload)
            if error_text is not None:
                values.append(RcnnError(error_text))
            elif raw_value is None:
                values.append(None)
            else:
                values.append(msgspec.convert(raw_value, value_type, str_keys=True, dec_hook=_decode_extension))
        values[self.rank] = value
        return values

    def broadcast[Value](self, value: Value, value_type: Any) -> Value:
        """Return the main process's `value`."""
        values: list[Any] = self.all_gather(value if self.is_main else None, value_type)
        return values[0]

    def reduce_any(self, flag: bool) -> bool:
        return any(self.all_gather(bool(flag), bool))

    def run_on_main_process[Result](
        self, function: Callable[..., Result], *arguments: Any, result_type: Any = Any
    ) -> Result:
        """Call `function` on rank 0. All ranks get its result or raise its `RcnnError`, so none is left waiting."""
        if self.world_size == 1:
            return function(*arguments)
        result: Any = self.broadcast(capture_error(function, *arguments) if self.is_main else None, result_type)
        if isinstance(result, RcnnError):
            raise result
        return result

    def map_shards[Item, Result](
        self, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item], result_type: Any
    ) -> Generator[Result, None, None]:
        """Yield one result per item, in order, on all ranks. `function` maps this rank's shard of `items` to results.

        An `RcnnError` that `function` yields is yielded. One that it raises is raised on all ranks.
        """
        if self.world_size == 1:
            yield from function(items)
            return
        shard_results = iter(function(items[self.rank :: self.world_size]))
        for start in range(0, len(items), self.world_size):
            try:
                result, has_raised = next(shard_results, None), False
            except RcnnError as error:
                result, has_raised = error, True  # type: ignore[assignment]
            results: list[Any] = self.all_gather(result, result_type)
            for raised_error in itertools.compress(results, self.all_gather(has_raised, bool)):
                raise raised_error
            yield from results[: len(items) - start]


def get_world_size() -> int:
    """Return the number of processes that torchrun started, or 1 outside torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if {"RANK", "MASTER_ADDR"} <= os.environ.keys() else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_local_rank() -> int:
    """Return the rank among the processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def get_restart_counts() -> tuple[int, int]:
    """Return how often torchrun has restarted this machine's processes, and its limit."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)), int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))


def _encode_extension(value: Any) -> Any:
    import numpy as np  # here, since `rcnn --help` imports this module

    if isinstance(value, np.ndarray):
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        return buffer.getvalue()  # msgspec writes bytes as base64
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value)


def _decode_extension(value_type: type, value: Any) -> Any:
    import numpy as np

    if value_type is Path:
        return Path(value)
    return np.load(io.BytesIO(msgspec.convert(value, bytes)), allow_pickle=False)
