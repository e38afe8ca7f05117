"""Construction of layers whose weights are about to be overwritten."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RANDOM_INITIALIZERS = {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_}


class SkipInitialization(TorchFunctionMode):
    """Within this scope, and in this thread only, new weights keep their uninitialized memory.

    The meta device also skips the work, but its random operators import SymPy, which takes 0.3 s.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)
