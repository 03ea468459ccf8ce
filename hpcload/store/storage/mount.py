"""`Mount`: one store's access to buckets, web servers, and local files that cache_dir stages."""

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
    """A process's clients, listings and buffers for one store, which so has its own versions.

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
        """Replace the threads and locks in a child. Open files refer to the supply, so it stays."""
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
        """Add what a rank has found out."""
        listings, headers = news
        self.listings.learn(listings)
        self.headers.learn(headers)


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
