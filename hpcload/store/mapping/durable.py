"""Durable writes: data is synced before any mark or manifest refers to it.

Any rank calls these for the files that it writes into a result. None is collective.
"""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from typing import Any

from hpcload.errors import CapacityError, DataError


@contextlib.contextmanager
def writing_to(folder: str) -> Iterator[None]:
    """Turn an OSError into a CapacityError or a DataError that names the folder."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CapacityError(
                f"map cannot write to {folder}: {error.strerror}. Make room, or move the folder, "
                "and run it again: it goes on where it was."
            ) from error
        raise DataError(f"map cannot write to {folder}: {error}.") from error


def write_at(fd: int, data: Any, at: int) -> None:
    """Write all of some bytes."""
    rest = memoryview(data)
    while len(rest):
        written = os.pwrite(fd, rest, at)
        rest = rest[written:]
        at += written


def sync_folder(path: str) -> None:
    """Sync a folder, so that the names of new files in it survive a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(fd)


def write_file(path: str, data: bytes) -> None:
    """Write a file, and sync it."""
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_json(path: str, content: dict[str, Any], draft: str) -> None:
    """Replace a file by JSON atomically, through the temporary path `draft`."""
    write_file(draft, json.dumps(content).encode() + b"\n")
    os.replace(draft, path)
