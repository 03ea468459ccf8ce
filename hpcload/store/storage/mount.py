"""One store's way to buckets, to web servers, and to a file system that it stages."""

import contextlib
import contextvars
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from hpcload.errors import ArgumentError
from hpcload.store.storage import urls
from hpcload.store.storage.disk_cache import DiskCache
from hpcload.store.storage.fetcher import Fetcher
from hpcload.store.storage.headers import Headers
from hpcload.store.storage.listings import Listings
from hpcload.store.storage.requests import Requests
from hpcload.store.storage.supply import Supply

T = TypeVar("T")

current: contextvars.ContextVar["Mount | None"] = contextvars.ContextVar("mount", default=None)
_mounts: weakref.WeakSet["Mount"] = weakref.WeakSet()


class Mount:
    """What a process knows and holds of them. Each store has its own, and so its own versions.

    A store of plain local files has none. Code that reads another store's files runs `mounted`.
    """

    def __init__(
        self, secrets: Mapping[str, urls.Secret], cache: DiskCache | None, is_remote: bool
    ) -> None:
        self.cache = cache
        self.is_remote = is_remote  # whether any path is a URL
        self.era = 0  # of the indexes of folders. See `DiskCache.era`
        self.headers = Headers()
        self._is_forked = False
        requests = Requests(secrets)
        self.listings = Listings(requests)
        self.supply = Supply(Fetcher(requests, cache))
        _mounts.add(self)

    def after_fork(self) -> None:
        """Begin anew with threads and locks. Open files keep their supply, so it must stay."""
        self._is_forked = True
        self.supply.after_fork()

    def check_process(self) -> None:
        """Call this before reading rows. obstore would wait for ever in a forked process."""
        if self._is_forked and self.is_remote:
            raise ArgumentError(
                "A forked process, such as a DataLoader's worker, cannot read a store that stays "
                "at its URL. Use hpcload.Loader, with processes= if need be, or num_workers=0."
            )

    def supplies(self, path: str) -> bool:
        """Tell whether a file's bytes come through the supply."""
        return self.cache is not None or urls.is_url(path)

    def news(self) -> Any:
        """Return what this rank has found out since the last call, for all ranks to `learn`."""
        return self.listings.news(), self.headers.news()

    def learn(self, news: Any) -> None:
        """Take in what a rank has found out."""
        self.listings.learn(news[0])
        self.headers.learn(news[1])


def _after_fork() -> None:
    for mount in _mounts:
        mount.after_fork()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def mounted(mount: Mount | None) -> Iterator[None]:
    """Have this thread's calls to storage go through a mount. Do not yield within the block."""
    token = current.set(mount)
    try:
        yield
    finally:
        current.reset(token)


def each_mounted(mount: Mount | None, items: Iterator[T]) -> Iterator[T]:
    """Yield items that are each made through a mount."""
    while True:
        with mounted(mount):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
