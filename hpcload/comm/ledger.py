"""Where a rank's time goes."""

import contextlib
from collections.abc import Iterator
from time import perf_counter


class Ledger:
    """Seconds spent on each kind of thing but computing, and single spans while tracing."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("data", "exchange", "waiting", "saving"), 0.0)
        self.spans: list[tuple[str, str, float, float]] | None = None
        self.samples = 0  # that loaders have delivered, to all ranks
        self.training: list[object] = []  # if any, the only loaders whose samples count
        self._until = 0.0

    def enter(self, kind: str, name: str, start: float) -> float:
        """Book the time from `start` to now, less what an inner span has booked. Return it."""
        if start < self._until:
            start = self._until
        self._until = now = perf_counter()
        self.seconds[kind] += now - start
        if self.spans is not None:
            self.spans.append((kind, name, start, now))
        return now - start

    @contextlib.contextmanager
    def booking(self, kind: str, name: str) -> Iterator[None]:
        """Book a whole block as `kind`, whatever happens within it."""
        start, seconds, spans = perf_counter(), dict(self.seconds), self.spans
        self.spans = None
        try:
            yield
        finally:
            self.seconds, self.spans, self._until = seconds, spans, start
            self.enter(kind, name, start)
