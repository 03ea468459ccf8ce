"""Write files so that what a later file says of them holds after a power cut."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from typing import Any

from hpcload.errors import CapacityError, DataError


@contextlib.contextmanager
def writing_to(folder: str) -> Iterator[None]:
    """Say what a failure to write means for the map."""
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
    """Make the names in a folder last."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(fd)


def write_file(path: str, data: bytes) -> None:
    """Make a file, and wait for the disk."""
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_json(path: str, content: dict[str, Any], draft: str) -> None:
    """Put JSON in the place of a file at one stroke, by way of the path `draft`."""
    write_file(draft, json.dumps(content).encode() + b"\n")
    os.replace(draft, path)
