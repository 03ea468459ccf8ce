"""Where a rank's time goes. Compiled, since every batch and sync point comes here."""

from libc.stdint cimport int64_t

from hpcload.kernels.native cimport hl_now

import contextlib


def now():
    """Return the seconds on the timer's clock."""
    return hl_now() * 1e-9


cdef class Timer:
    """A rank's seconds in each category other than computing, and its spans while tracing.

    It belongs to one channel and that channel's thread. The watchdog only reads it.
    """

    def __init__(self):
        self.seconds = dict.fromkeys(("data", "exchange", "waiting", "saving"), 0.0)
        self.training = []
        self.awaited = []

    def begin_wait(self, str what):
        """Have the watchdog time a wait for `what`, until `end_wait`. Return the time."""
        self.awaited.append(what)
        self.waits += 1
        self.waiting += 1
        return hl_now() * 1e-9

    def end_wait(self, str what):
        """Undo `begin_wait`."""
        self.waiting -= 1
        self.awaited.remove(what)

    @contextlib.contextmanager
    def awaiting(self, what):
        """Have the watchdog time a block as a wait for `what`."""
        self.begin_wait(what)
        try:
            yield
        finally:
            self.end_wait(what)

    cpdef double enter(self, str kind, str name, double start):
        """Record the time from `start` to now, less any inner span's. Return the seconds."""
        start = max(start, self.until)
        self.until = hl_now() * 1e-9
        self.seconds[kind] = <double>self.seconds[kind] + (self.until - start)
        if self.spans is not None:
            self.spans.append((kind, name, start, self.until))
        return self.until - start

    def deliver(self, loader, int64_t samples, double start):
        """Record the delivery of a batch, and return how long it was waited for."""
        if not self.training or loader in self.training:
            self.samples += samples
        return self.enter("data", "loader", start)

    @contextlib.contextmanager
    def booking(self, kind, name):
        """Record a whole block as `kind`, and discard what is recorded within it."""
        start = now()
        seconds = dict(self.seconds)
        spans = self.spans
        self.spans = None
        try:
            yield
        finally:
            self.seconds = seconds
            self.spans = spans
            self.until = start
            self.enter(kind, name, start)
