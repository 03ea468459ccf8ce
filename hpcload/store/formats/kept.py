"""Wide files stay open while a store is made, so that each field does not parse the footer anew."""

import contextlib
import random
import resource
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

import cachetools

_BUDGET = 1 << 28  # bytes
_MOST_FILES = 256
_WIDE = 16  # columns


class Opened(Protocol):
    """An open file, with what has been parsed of it. One thread at a time uses it."""

    @property
    def width(self) -> int:
        """The number of columns."""

    @property
    def nbytes(self) -> int:
        """About how much memory it may come to hold."""

    def close(self) -> None:
        """Close the file."""


T = TypeVar("T", bound=Opened)


def is_wide(columns: int) -> bool:
    """Tell whether a file of so many columns is kept."""
    return columns >= _WIDE


def _cost(opened: Opened) -> int:
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, _MOST_FILES)
    return min(max(opened.nbytes, _BUDGET // max(files, 1)), _BUDGET)


# Each field goes through the files in the same order, so LRU would evict the one needed next.
# Hence random eviction. pyarrow closes an evicted file when its last reference goes.
_idle: cachetools.Cache[Hashable, Any] = cachetools.RRCache(
    _BUDGET, choice=random.Random(0).choice, getsizeof=_cost
)
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed(key: Hashable, open_file: Callable[[], T]) -> Iterator[T]:
    """Give one thread the file that is kept under `key`, or else a newly opened one."""
    with _lock:
        opened = _idle.pop(key, None)
    if opened is None:
        opened = open_file()
    with contextlib.ExitStack() as closer:
        closer.callback(opened.close)
        yield opened
        if is_wide(opened.width):
            closer.pop_all()
            with _lock:
                _idle[key] = opened


def close_all() -> None:
    """Close the files that are kept. Call it when a store has been made, or has failed."""
    with _lock:
        while _idle:
            _idle.popitem()[1].close()
