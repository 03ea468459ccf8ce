"""Give a store its mount, if it reads URLs or has a cache_dir."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from hpcload.errors import ArgumentError, ArgumentTypeError, integer
from hpcload.store import progress, storage
from hpcload.store.formats import crashes
from hpcload.store.formats.field import Field, secrets_of
from hpcload.store.storage import urls
from hpcload.store.storage.disk_cache import DiskCache
from hpcload.store.storage.mount import current
from hpcload.store.storage.threads import Threads

T = TypeVar("T")
U = TypeVar("U")

_AT_ONCE = 16  # remote files that a rank describes at a time


class CacheOptions(NamedTuple):
    """What a user gives for `cache_dir` and `cache_dir_bytes`."""

    folder: Any = None
    limit: Any = 0


def _disk_cache(options: CacheOptions) -> DiskCache | None:
    limit = integer("cache_dir_bytes", options.limit)
    if options.folder is None:
        if limit:
            raise ArgumentError("cache_dir_bytes bounds cache_dir, which is not given.")
        return None
    folder = options.folder
    if isinstance(folder, os.PathLike):
        folder = os.fspath(folder)
    if not isinstance(folder, str) or not folder:
        raise ArgumentTypeError(f"cache_dir must be the path of a folder, not {folder!r:.80}.")
    if urls.looks_like_url(folder):
        raise ArgumentError("cache_dir must be a folder on the node's own disk, and not a URL.")
    return DiskCache(os.path.abspath(os.path.expanduser(folder)), limit)


def mount_for(fields: Sequence[Field], options: CacheOptions) -> storage.Mount | None:
    """Return a new mount, or None if the fields are plain local files."""
    cache = _disk_cache(options)
    is_remote = any(storage.is_url(field.paths[0]) for field in fields)
    if cache is None and not is_remote:
        return None
    return storage.Mount(secrets_of(fields), cache, is_remote)


def call_each(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Run some tasks of a `Spread` in this process: many at once, if they wait for a server."""

    def call(item: T) -> U:
        result = crashes.call_naming_file(function, item)
        progress.beat()
        return result

    mount = current.get()
    if mount is None or not mount.is_remote:
        return [call(item) for item in items]
    with warnings.catch_warnings():  # threads that each restore the filters leave wrong ones
        return Threads("hpcload-open", _AT_ONCE).map(call, items)
