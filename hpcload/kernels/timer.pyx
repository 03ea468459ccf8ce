"""Where a rank's time goes. Compiled, since every batch and sync point comes here."""

from libc.stdint cimport int64_t

from hpcload.kernels.native cimport hl_now

import contextlib


def now():
    """Return the seconds on the timer's clock."""
    return hl_now() * 1e-9


cdef class Timer:
    """Seconds spent on each kind of thing but computing, and single spans while tracing."""

    def __init__(self):
        self.seconds = dict.fromkeys(("data", "exchange", "waiting", "saving"), 0.0)
        self.training, self.awaited = [], []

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
        """Book the time from `start` to now, less what an inner span has booked. Return it."""
        start = max(start, self.until)
        self.until = hl_now() * 1e-9
        self.seconds[kind] = <double>self.seconds[kind] + (self.until - start)
        if self.spans is not None:
            self.spans.append((kind, name, start, self.until))
        return self.until - start

    def deliver(self, loader, int64_t samples, double start):
        """Book a batch, and return how long it was waited for."""
        if not self.training or loader in self.training:
            self.samples += samples
        return self.enter("data", "loader", start)

    @contextlib.contextmanager
    def booking(self, kind, name):
        """Book a whole block as `kind`, whatever happens within it."""
        start, seconds, spans = now(), dict(self.seconds), self.spans
        self.spans = None
        try:
            yield
        finally:
            self.seconds, self.spans, self.until = seconds, spans, start
            self.enter(kind, name, start)
