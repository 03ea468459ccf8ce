"""The first server's decisions: versions, staleness and rounds. It holds no arrays and no MPI."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ServerStats:
    """A parameter server's counts, over all ranks.

    `names` lists what each server holds. `expected` is the quorum, and `received` says how many
    pushes each name's open round has. Staleness is that of the accepted pushes.
    """

    names: list[list[Any]]
    versions: dict[Any, int]
    expected: int
    received: dict[Any, int]
    accepted: int = 0
    refused: int = 0
    max_staleness: int = 0
    total_staleness: int = 0

    @property
    def mean_staleness(self) -> float:
        """By how many versions an accepted push was behind, on average."""
        return self.total_staleness / max(self.accepted, 1)


@dataclass
class Rounds:
    """The open rounds. Each has a total weight, and is due `deadline` seconds after its first push.

    Not thread-safe: while the first server's thread runs, only that uses it.
    """

    stats: ServerStats
    lr: float
    max_staleness: int | None
    deadline: float | None
    weights: dict[Any, float] = field(default_factory=dict)
    _due: dict[Any, float] = field(default_factory=dict)

    def push(self, bases: dict[Any, int], weight: float, now: float) -> bool:
        """Count a push that was computed from the versions `bases`, unless it is stale."""
        stats = self.stats
        behind = max(0, *(stats.versions[name] - base for name, base in bases.items()))
        if self.max_staleness is not None and behind > self.max_staleness:
            stats.refused += 1
            return False
        stats.accepted += 1
        stats.total_staleness += behind
        stats.max_staleness = max(stats.max_staleness, behind)
        for name in bases:
            stats.received[name] += 1
            self.weights[name] = self.weights.get(name, 0.0) + weight
            self._due.setdefault(name, now + (self.deadline or math.inf))
        return True

    def next_due(self) -> float:
        """Return when the first open round falls due."""
        return min(self._due.values(), default=math.inf)

    def due(self, now: float) -> list[Any]:
        """Return the names whose rounds are full or late."""
        received = self.stats.received
        quorum = self.stats.expected
        return [name for name, due in self._due.items() if received[name] >= quorum or due <= now]

    def close_rounds(self, names: list[Any]) -> dict[Any, float]:
        """End the open rounds among `names`. Return the factor by which each sum is subtracted."""
        steps = {name: self.lr / self.weights.pop(name) for name in names if name in self.weights}
        for name in steps:
            del self._due[name]
            self.stats.received[name] = 0
            self.stats.versions[name] += 1
        return steps

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        counts = {k: v for k, v in vars(self.stats).items() if k not in ("names", "expected")}
        return copy.deepcopy({"lr": self.lr, "weights": self.weights, "counts": counts})

    def restore(self, state: dict[str, Any], now: float) -> None:
        """Undo `state`. Open rounds get their whole deadline again."""
        self.lr = state["lr"]
        self.weights = dict(state["weights"])
        vars(self.stats).update(copy.deepcopy(state["counts"]))
        self._due = dict.fromkeys(self.weights, now + (self.deadline or math.inf))
