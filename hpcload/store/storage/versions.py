"""What tells one version of a file or an object from another.

Stamps are taken when files are listed. `Fetcher` and `Requests` check each read against its
version, and raise the error of `changed` if the file differs.
"""

import os
from typing import NamedTuple

from hpcload.errors import DataError

_INT63 = 2**63 - 1
ADVICE = "Leave a store's files as they are for as long as it reads them."


class Stamp(NamedTuple):
    """Changes when a file does. In place of an inode, an object has its ETag's hash."""

    size: int
    modified: int
    inode: int


class Version(NamedTuple):
    """A file or an object as it was when it was listed. No other is ever read in its place."""

    path: str
    size: int
    mark: int


class Extent(NamedTuple):
    """A byte range of a version."""

    version: Version
    start: int
    stop: int


def local_stamp(status: os.stat_result) -> Stamp:
    """Return the stamp of a file on a file system."""
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino & _INT63)


def local_mark(stamp: Stamp) -> int:
    """Return a file's time and inode in one number."""
    return (stamp.modified ^ stamp.inode) & _INT63


def changed(path: str, how: str = "has changed") -> DataError:
    """Return the error for a file that is no longer as it was."""
    return DataError(f"{path} {how} since the store was opened. {ADVICE}")
