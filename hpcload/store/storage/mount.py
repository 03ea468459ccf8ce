"""`Mount`: one store's access to buckets, web servers, and local files that cache_dir stages.

`store.sources.mounting` makes it as the store opens. The package's functions find it in a context
variable, which `mounted` sets.
"""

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
    """A process's clients, listings and buffers for one store.

    Listings are cached for the store's life, so it keeps to the versions of the objects that it
    first saw. A store of plain local files has no mount. Code that reads the files of a store that
    has one must do so within `mounted`.
    """

    def __init__(
        self, secrets: Mapping[str, urls.Secret], cache: DiskCache | None, is_remote: bool
    ) -> None:
        self.cache = cache
        self.is_remote = is_remote  # whether any path is a URL
        # Part of the cache key of a folder's index. It changes once a file has been found to differ
        # from its index, so that the next job indexes the folders again. See `DiskCache.era`.
        self.era = 0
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
        """Return the listings and file headers read since the last call, for all to `learn`."""
        return self.listings.news(), self.headers.news()

    def learn(self, news: Any) -> None:
        """Cache another rank's `news`, so that this one need not request the same."""
        listings, headers = news
        self.listings.learn(listings)
        self.headers.learn(headers)


def _after_fork() -> None:
    for mount in _mounts:
        mount.after_fork()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def mounted(mount: Mount | None) -> Iterator[None]:
    """Have this thread's calls to storage go through a mount.

    A generator must not yield within the block, or its caller would be left with the mount. Use
    `each_mounted` for that.
    """
    token = current.set(mount)
    try:
        yield
    finally:
        current.reset(token)


def each_mounted(mount: Mount | None, items: Iterator[T]) -> Iterator[T]:
    """Yield from `items`, with the mount entered only during each `next`."""
    while True:
        with mounted(mount):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
