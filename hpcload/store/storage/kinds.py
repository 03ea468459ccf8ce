"""What the path of a described source stands for, which decides how changes to it are noticed.

The code that loads or reads a source calls `kind_of`, to tell whether it may use a file descriptor.
"""

import enum

from hpcload.store.storage.urls import is_url
from hpcload.store.storage.versions import Stamp

FOLDER_SIZE = -1  # in a `folder_stamp`


class PathKind(enum.Enum):
    """Only a FILE has a descriptor, and a stamp that shows a write to it."""

    FILE = enum.auto()  # on a file system
    FOLDER = enum.auto()  # on a file system; its files are checked as they are read
    OBJECT = enum.auto()  # at a URL; each read asks for the version that was listed
    PREFIX = enum.auto()  # a folder of objects
    ARRAY = enum.auto()  # an array of the program, whose path is only a name for errors

    @property
    def is_local(self) -> bool:
        """Whether it is on a file system."""
        return self is PathKind.FILE or self is PathKind.FOLDER


def kind_of(path: str, stamp: Stamp) -> PathKind:
    """Return the kind of a described source, with no I/O.

    Local paths are absolute by then. A folder's stamp is all zeros, or a `folder_stamp`.
    """
    is_folder = not any(stamp) or stamp.size == FOLDER_SIZE
    if path.startswith("/"):
        return PathKind.FOLDER if is_folder else PathKind.FILE
    if is_url(path):
        return PathKind.PREFIX if is_folder else PathKind.OBJECT
    return PathKind.ARRAY
