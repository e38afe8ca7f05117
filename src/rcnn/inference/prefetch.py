"""Computing the next items of a stream in threads while the current one is in use."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `map(function, items)` in order, at most `thread_count` items ahead, so that memory stays flat."""
    if not thread_count:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch_iterator[Item](iterator: Iterator[Item]) -> Iterator[Item]:
    """Yield the items of `iterator`, none of which is None, while a thread computes the next one."""
    for item in prefetch(lambda _: next(iterator, None), itertools.count(), thread_count=1):
        if item is None:
            return
        yield item
