"""Where a rank's time goes."""

from time import perf_counter


class Ledger:
    """Seconds spent on each kind of thing but computing, and single spans while tracing."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("data", "exchange", "waiting", "saving"), 0.0)
        self.spans: list[tuple[str, str, float, float]] | None = None
        self._until = 0.0

    def enter(self, kind: str, name: str, start: float) -> None:
        """Book the time from `start` to now, less any that an inner span has booked."""
        start, self._until = max(start, self._until), perf_counter()
        self.seconds[kind] += self._until - start
        if self.spans is not None:
            self.spans.append((kind, name, start, self._until))
