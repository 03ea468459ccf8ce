"""Checks for files that a source reads beside its own, which the store checks for it."""

import os
from collections.abc import Iterable

from hpcload.errors import DataError
from hpcload.store import storage

ADVICE = "Leave a store's files as they are for as long as it reads them."


def changed(path: str, how: str = "has changed") -> DataError:
    """Return the error for a file that is no longer as it was."""
    return DataError(f"{path} {how} since the store was opened. {ADVICE}")


def check_untouched(paths: Iterable[str], since: int) -> None:
    """Call this after reading files that were too many to stamp, such as Zarr's chunks.

    `since` is `Source.described`. A file may be absent, unless its folder has changed since then.
    """
    for path in paths:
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
