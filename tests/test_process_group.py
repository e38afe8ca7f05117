"""The collectives and their JSON transport, with one thread per rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from rcnn.errors import RcnnError, capture_error
from rcnn.process_group import ProcessGroup

BARRIER_TIMEOUT_SECONDS = 30
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)
ARRAYS = array_strategies.arrays(
    st.sampled_from([np.float32, np.float64, np.int64, np.bool_]), array_strategies.array_shapes(min_side=0, max_side=3)
)


@dataclass(frozen=True)
class Record:
    path: Path
    array: np.ndarray
    sizes: tuple[int, ...]


class ThreadProcessGroup(ProcessGroup):
    def __init__(self, rank, payloads, barrier):
        self.rank, self.world_size, self.payloads, self.barrier = rank, len(payloads), payloads, barrier

    def all_gather_bytes(self, payload):
        self.payloads[self.rank] = payload
        self.barrier.wait()
        payloads = list(self.payloads)
        self.barrier.wait()
        return payloads


def run_ranks(world_size, function):
    """Return each rank's result of `function(group)`, or the `RcnnError` that it raised."""
    payloads, barrier = [b""] * world_size, threading.Barrier(world_size, timeout=BARRIER_TIMEOUT_SECONDS)
    groups = [ThreadProcessGroup(rank, payloads, barrier) for rank in range(world_size)]
    with ThreadPoolExecutor(world_size) as executor:
        return list(executor.map(lambda group: capture_error(function, group), groups))


@given(st.lists(JSON_VALUES, min_size=1, max_size=3))
def test_all_gather_gives_every_rank_all_values(values):
    assert run_ranks(len(values), lambda group: group.all_gather(values[group.rank], Any)) == [values] * len(values)


@given(ARRAYS, st.text("aé猫 /."))
def test_broadcast_preserves_arrays_paths_and_tuples(array, path_text):
    record = Record(Path(path_text), array, (np.int64(3), 4))
    _, received = run_ranks(2, lambda group: group.broadcast(record if group.is_main else None, Record))
    assert (received.path, received.sizes) == (record.path, (3, 4))
    np.testing.assert_array_equal(received.array, array, strict=True)


def test_undecodable_file_names_are_transported():
    """Python represents the bytes of such a name as lone surrogates, which are not valid UTF-8."""
    name = b"caf\xe9.png".decode(errors="surrogateescape")
    assert run_ranks(2, lambda group: group.all_gather([name], list[str])) == [[[name]] * 2] * 2
    assert run_ranks(2, lambda group: group.broadcast(Path(name), Path)) == [Path(name)] * 2
    assert [str(error) for error in run_ranks(2, lambda group: group.broadcast(RcnnError(name), str))] == [name] * 2


def test_non_finite_floats_are_transported():
    assert run_ranks(2, lambda group: group.broadcast([np.inf, -np.inf], list[float])) == [[np.inf, -np.inf]] * 2
    assert np.isnan(run_ranks(2, lambda group: group.broadcast(np.nan, float))).all()


def test_main_process_function_runs_once_and_its_error_reaches_every_rank():
    calls = []

    def raise_error():
        raise RcnnError("disk full")

    assert run_ranks(3, lambda group: group.run_on_main_process(lambda: calls.append(group.rank) or 7)) == [7] * 3
    assert calls == [0]
    assert [str(error) for error in run_ranks(3, lambda group: group.run_on_main_process(raise_error))] == [
        "disk full"
    ] * 3


@given(st.integers(1, 4), st.integers(0, 9))
def test_map_shards_processes_each_item_once_and_keeps_the_order(world_size, item_count):
    processed = []

    def square_items(items):
        processed.extend(items)
        return (item**2 for item in items)

    results = run_ranks(world_size, lambda group: list(group.map_shards(square_items, range(item_count), int)))
    assert results == [[item**2 for item in range(item_count)]] * world_size
    assert sorted(processed) == list(range(item_count))


@pytest.mark.parametrize("world_size", [1, 3])
def test_map_shards_yields_yielded_errors_and_raises_raised_ones(world_size):
    def check_items(items):
        for item in items:
            if item == 4:
                raise RcnnError("raised")
            yield RcnnError("yielded") if item == 1 else item

    def collect_results(group, item_count):
        return [str(result) for result in group.map_shards(check_items, range(item_count), int)]

    assert run_ranks(world_size, lambda group: collect_results(group, 3)) == [["0", "yielded", "2"]] * world_size
    assert [str(error) for error in run_ranks(world_size, lambda group: collect_results(group, 6))] == [
        "raised"
    ] * world_size
