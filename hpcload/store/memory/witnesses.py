"""Open descriptors by which a small store's files can still be checked after they are deleted."""

import os
import resource
import weakref

from hpcload.store import storage
from hpcload.store.storage import Stamp

_MOST_FILES = 64  # of a store


class _Witness:
    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd)


_everyone: weakref.WeakSet[_Witness] = weakref.WeakSet()


class Witnesses:
    """Tells a file that was only deleted, whose rows were right, from one that was changed too."""

    def __init__(self, files: int) -> None:
        self._is_small = files <= _MOST_FILES
        self._held: dict[int, _Witness] = {}

    def keep(self, file: int, fd: int) -> None:
        """Hold on to an open file, if this process has descriptors to spare."""
        if not self._is_small or file in self._held:
            return
        if len(_everyone) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16:
            _everyone.add(self._held.setdefault(file, _Witness(fd)))

    def stamp(self, file: int) -> Stamp | None:
        """Return the present stamp of a file, if it is held and its server still has it."""
        try:
            return storage.stamp_of(self._held[file].fd)
        except (KeyError, OSError):
            return None
