"""Notice changes to the files that a source reads beside its own, such as Zarr's chunks.

`memory.watch` only checks the one file that a source is named after.
"""

import os
import time
from collections.abc import Iterable

from hpcload.store import storage
from hpcload.store.storage.versions import changed as changed

_FRESH = 10 * 10**9  # nanoseconds
_MOST_AHEAD = 3600 * 10**9  # a later time is not clock skew, and would hide writes until then


def present_time(folder: str) -> int:
    """Return the time now, by a file server's clock if the files below `folder` show it ahead.

    Only files that were just written can show that, so an older folder is not walked.
    """
    now = time.time_ns()
    if storage.is_url(folder):  # whose objects are pinned to their versions instead
        return now
    places = filter(storage.exists, [folder, os.path.join(folder, "c")])  # Zarr 3's chunks
    if max(map(storage.touched, places)) < now - _FRESH:
        return now
    return min(max(now, _last_touched(folder)), now + _MOST_AHEAD)


def _last_touched(folder: str) -> int:
    last = storage.touched(folder)
    for entry in storage.entries(folder):
        if entry.is_dir(follow_symlinks=False):
            last = max(last, _last_touched(entry.path))
        elif entry.is_file():
            last = max(last, storage.touched(entry.path))
    return last


def check_untouched(paths: Iterable[str], since: int) -> None:
    """Call this after reading files that were too many to stamp, such as Zarr's chunks.

    `since` is `Source.described`. A file may be absent, unless its folder has changed since then.
    """
    for path in paths:
        if storage.is_url(path):
            return
        try:
            if storage.touched(path) > since:
                raise changed(path, "has been written, moved or given other permissions")
        except FileNotFoundError:
            _check_long_absent(path, since)


def _check_long_absent(path: str, since: int) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    while not storage.exists(folder):
        folder = os.path.dirname(folder)
    if storage.touched(folder) > since:
        raise changed(path, "is absent, and its folder has changed")
