"""Chunks of supplied files that are fetched and decoded before a batch needs them."""

import contextlib
import os
from collections.abc import Callable

from hpcload.store import storage
from hpcload.store.storage import Extent, Mount
from hpcload.store.storage.threads import Threads

_MOST_DECODERS = 8
_READERS = 16


class LoadsAhead:
    """One rank's threads for that. Any thread may call it."""

    def __init__(self, mount: Mount, ranks: int) -> None:
        self.mount = mount
        self._pid = os.getpid()
        self._is_closed = False
        cores = len(os.sched_getaffinity(0))
        decoders = min(max(cores // ranks, 2), _MOST_DECODERS)
        self._decoders = Threads("hpcload-decode", decoders)
        self._readers = Threads("hpcload-read", _READERS)

    @property
    def is_open(self) -> bool:
        """Whether loads that are begun now will run. A forked process has none of the threads."""
        return not self._is_closed and self._pid == os.getpid()

    def begin(
        self, extents: list[Extent], load: Callable[[], object], give_up: Callable[[], None]
    ) -> None:
        """Fetch a chunk's bytes, and have it loaded. Else, as after `close`, it is given up."""

        def run() -> None:
            if self._is_closed:
                give_up()
                return
            with contextlib.suppress(Exception), storage.mounted(self.mount):
                load()  # whoever takes its rows tries again, and meets the error

        # Where the bytes are not known, each load waits for its own requests.
        threads = self._decoders if extents else self._readers
        self.mount.supply.expect(extents, then=lambda: threads.submit(run))

    def close(self) -> None:
        """Give up the loads that have not begun."""
        self._is_closed = True
