"""Threads that fetch and decode chunks into the cache before a batch needs them."""

import contextlib
import os
from collections.abc import Callable

from hpcload.store import storage
from hpcload.store.storage import Extent, Mount
from hpcload.store.storage.threads import Threads

_LEAST_DECODERS = 2
_MOST_DECODERS = 8
_READERS = 16


class LoadsAhead:
    """The threads of one of a node's `ranks`. Any thread may call it."""

    def __init__(self, ranks: int) -> None:
        self._pid = os.getpid()
        self._is_closed = False
        own_cores = len(os.sched_getaffinity(0)) // ranks
        decoders = min(max(own_cores, _LEAST_DECODERS), _MOST_DECODERS)
        self._decoders = Threads("hpcload-decode", decoders)
        self._readers = Threads("hpcload-read", _READERS)  # which mostly wait for the network

    @property
    def is_open(self) -> bool:
        """Whether loads that are begun now will run. A forked process has none of the threads."""
        return not self._is_closed and self._pid == os.getpid()

    def begin(
        self,
        mount: Mount | None,
        extents: list[Extent],
        load: Callable[[], object],
        give_up: Callable[[], None],
    ) -> None:
        """Have a thread call `load`, or else `give_up` if this has been closed by then.

        With a `mount`, the chunk's `extents` are fetched first. If they are not known, `load`
        waits for its own requests.
        """

        def run() -> None:
            if self._is_closed:
                give_up()
                return
            # Whoever takes the chunk's rows loads it again, and so meets any error in its turn.
            with contextlib.suppress(Exception), storage.mounted(mount):
                load()

        if mount is None:
            self._decoders.submit(run)
            return
        threads = self._decoders if extents else self._readers
        mount.supply.expect(extents, then=lambda: threads.submit(run))

    def close(self) -> None:
        """Give up the loads that have not begun."""
        self._is_closed = True
