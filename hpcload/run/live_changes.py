"""Changes of hyperparameters on their way to all ranks, from `run.set` and `hpcload set`.

`run.set` calls `request` on any one rank. Within `run.step`, the `Messenger` of `notices.py` calls
`read_inbox` on rank 0, and `apply` on every rank.
"""

from pathlib import Path
from typing import Any

from hpcload.errors import HpcloadError
from hpcload.run import inbox
from hpcload.run.hyperparameters import Hyperparameters
from hpcload.run.telemetry.monitor import Monitor

Request = tuple[str, Any, str]  # a name, its new value, and who sent it


class LiveChanges:
    """`pending` holds this rank's requests until the next step shares them."""

    def __init__(self, directory: Path, monitor: Monitor) -> None:
        self.hyperparameters = Hyperparameters()
        self.pending: list[Request] = []
        self._directory = directory
        self._monitor = monitor
        self._replies: list[Path] = []

    @property
    def from_outside(self) -> bool:
        """Whether a sender waits for a change, which a rerun would not make again."""
        return bool(self._replies)

    def request(self, name: str, value: Any, source: str) -> None:
        """Ask for a change, or refuse its name or type."""
        self.pending.append((name, self.hyperparameters.check(name, value), source))

    def read_inbox(self, step: int) -> None:
        """Take the requests of `hpcload set`, and refuse the bad ones to their senders. Rank 0."""
        for path, texts in inbox.take_requests(self._directory):
            try:
                values = {k: self.hyperparameters.parse(k, text) for k, text in texts.items()}
            except HpcloadError as error:
                inbox.reply(path, step=step, error=str(error))
            else:
                self.pending += [(name, value, "hpcload set") for name, value in values.items()]
                self._replies.append(path)

    def apply(self, step: int, everyones: list[Request]) -> None:
        """Make all ranks' pending changes, log them, and answer their senders. Collective."""
        self.pending = []
        with self._monitor.writing():
            for change in [self.hyperparameters.apply(step, *each) for each in everyones]:
                facts = {"number": change.version, "name": change.name, "value": change.value}
                self._monitor.event("change", step, **facts, source=change.source)
            while self._replies:
                inbox.reply(self._replies.pop(), step=step)
