"""Replay of a function as CUDA graphs, one capture per combination of input shapes."""

import dataclasses
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rcnn.console import log_message
from rcnn.garbage_collection import disable_garbage_collection
from rcnn.ops.backend import uses_triton

MAX_CAPTURES = 128  # the least recently used is dropped. All share one memory pool and their input buffers.
REPLAY_TOLERANCE = 0.05  # relative; some kernels sum in an order that differs between calls


@dataclasses.dataclass
class _Capture:
    inputs: list[Tensor]  # the buffers that the graphs read
    output: Any = None  # whose tensors every replay overwrites
    graphs: list[torch.cuda.CUDAGraph] = dataclasses.field(default_factory=list)
    eager_actions: list[Callable[[], Any]] = dataclasses.field(default_factory=list)  # one between each two graphs

    def replay(self, arguments: Sequence[Tensor], run_actions: bool = True) -> Any:
        for buffer, tensor in zip(self.inputs, arguments, strict=True):
            buffer.copy_(tensor)
        for graph, action in itertools.zip_longest(self.graphs, self.eager_actions):
            graph.replay()
            if action is not None and run_actions:
                action()
        return self.output


class GraphedFunction:
    """Calls `function`, whose arguments and result are tensors nested in dataclasses, lists and tuples.

    On CUDA the first call with given shapes runs eagerly, which loads the kernels. The second is captured, and later
    ones are replayed. `function` must then have static shapes and no effect on Python objects, and its result is valid
    only until the next call. `state` lists the tensors that it modifies. On other devices every call is eager.

    The first capture is checked against an eager call. If they differ, or a capture fails, all later calls are eager.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, is_enabled: bool = True, state: Sequence[Tensor] = ()
    ) -> None:
        self.function, self.device, self.state = function, device, state
        self.is_enabled = is_enabled and uses_triton(device)
        self.setup_seconds = 0.0  # spent in eager warm-up calls and captures
        self._warmed_up_shapes: set[tuple[Any, ...]] = set()
        self._captures: OrderedDict[tuple[Any, ...], _Capture] = OrderedDict()
        self._arenas: dict[int, Tensor] = {}  # by the position of a tensor among the arguments
        self._handle_action: Callable[[Callable[[], Any]], Any] = _call
        if self.is_enabled:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    @property
    def capture_count(self) -> int:
        return len(self._captures)

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_enabled:
            return self.function(*arguments)
        tensors = _list_tensors(arguments)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        with torch.cuda.device(self.device):
            if shapes not in self._warmed_up_shapes:
                self._warmed_up_shapes.add(shapes)
                with self._use_capture_stream():
                    return self.function(*arguments)
            if shapes not in self._captures:
                try:
                    with self._use_capture_stream():
                        capture = self._capture(arguments)
                        if not self._captures and not self._matches_eager_call(capture, arguments):
                            raise RuntimeError("its replay differs from the eager result")
                except RuntimeError as error:  # such as a custom part that reads a tensor's value
                    cause = str(error).partition("\n")[0]
                    log_message(f"A CUDA graph could not be captured ({cause}), so graphs are off.")
                    self.is_enabled = False
                    return self.function(*arguments)
                self._captures[shapes] = capture
                if len(self._captures) > MAX_CAPTURES:
                    self._captures.popitem(last=False)
            self._captures.move_to_end(shapes)
            return self._captures[shapes].replay(tensors)

    def run_eagerly(self, action: Callable[[], Any]) -> None:
        """Call this inside `function` for an in-place operation that cannot be captured, such as a collective."""
        self._handle_action(action)

    def _capture(self, arguments: tuple[Any, ...]) -> _Capture:
        positions = itertools.count()
        buffers = _map_tensors(lambda tensor: self._allocate_input(next(positions), tensor), arguments)
        capture = _Capture(_list_tensors(buffers))

        def begin_graph() -> None:
            capture.graphs.append(torch.cuda.CUDAGraph())
            capture.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def split_graph(action: Callable[[], Any]) -> None:
            capture.graphs[-1].capture_end()
            capture.eager_actions.append(action)
            begin_graph()

        torch.cuda.empty_cache()  # the graphs' pool cannot use the blocks that the eager call left cached
        # Collecting another graph now would call CUDA functions that invalidate the capture.
        with self._redirect_actions(split_graph), disable_garbage_collection(), ExitStack() as stack:
            begin_graph()
            stack.callback(lambda: capture.graphs[-1].capture_end())
            capture.output = self.function(*buffers)
        return capture

    def _matches_eager_call(self, capture: _Capture, arguments: tuple[Any, ...]) -> bool:
        """Compare the results and the changes of `state`. Eager actions are skipped, since other ranks do not check."""
        initial_state = [tensor.detach().clone() for tensor in self.state]

        def compute_effects(function: Callable[[], Any]) -> list[Tensor]:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                effects = [tensor.nan_to_num().float().flatten() for tensor in _list_tensors(function())]
            changes = [torch.zeros(0, device=self.device)]
            for tensor, initial_value in zip(self.state, initial_state, strict=True):
                changes.append((tensor.detach() - initial_value).flatten())
                tensor.detach().copy_(initial_value)
            return [torch.cat(effects), torch.cat(changes)]

        with self._redirect_actions(lambda action: None):
            expected_effects = compute_effects(lambda: self.function(*arguments))
        effects = compute_effects(lambda: capture.replay(_list_tensors(arguments), run_actions=False))
        pairs = zip(effects, expected_effects, strict=True)
        return all((actual - expected).norm() <= REPLAY_TOLERANCE * expected.norm() for actual, expected in pairs)

    def _allocate_input(self, position: int, tensor: Tensor) -> Tensor:
        """Return a buffer like `tensor`. Sizes are powers of two, so memory is at most 4 times the largest input."""
        if position not in self._arenas or len(self._arenas[position]) < tensor.nbytes:
            self._arenas[position] = tensor.new_zeros(1 << (tensor.nbytes - 1).bit_length(), dtype=torch.uint8)
        strides = torch.empty_like(tensor).stride()
        return self._arenas[position][: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides)

    @contextmanager
    def _redirect_actions(self, handler: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
        self._handle_action = handler
        try:
            yield
        finally:
            self._handle_action = _call

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Autograd and cuBLAS keep state per stream, so the warm-up call must use the stream of the capture."""
        torch.cuda.synchronize()
        start_time = time.monotonic()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()
        self.setup_seconds += time.monotonic() - start_time


def _call(action: Callable[[], Any]) -> None:
    action()


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: _map_tensors(function, item) for name, item in vars(value).items()})
    return value


def _list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _map_tensors(tensors.append, value)
    return tensors
