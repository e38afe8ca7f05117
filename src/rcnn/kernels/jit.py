"""The decorator that compiles every kernel."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit


def compile_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """`numba.njit` with these `options`, which releases the GIL and caches on disk where it can.

    numba tries `$NUMBA_CACHE_DIR`, the package's `__pycache__` and the user's cache directory. If none is writable, the
    kernel is compiled in each process. A shared temporary directory is not safe, because numba unpickles its cache.
    """

    def decorate(function: Function) -> Function:
        try:
            return cast(Function, njit(cache=True, nogil=True, **options)(function))
        except RuntimeError:  # "cannot cache function: no locator available"
            return cast(Function, njit(nogil=True, **options)(function))

    return decorate
