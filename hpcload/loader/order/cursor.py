"""How far a loader or sampler has come, and the stored form of that."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpcload.errors import ArgumentError, ArgumentTypeError, integer

# Version 1 fixes these keys, Permutation's order, and Store._fingerprint.
VERSION = 1
_MOST = 2**64 - 1


class Cursor:
    """An epoch and a position in it. `identity` is what a stored state must have in common."""

    def __init__(self, seed: int, **identity: Any) -> None:
        self.seed, self.identity = integer("seed", seed, 0, _MOST), identity
        self.epoch = 0
        self.start = 0  # where a pass begins: not 0 only in a restored epoch
        self.position = 0  # after the last batch delivered
        self.within: Any = None  # what else the position depends on, such as a user's order
        self.restores = 0
        self.spent = False  # a pass has delivered its last batch, and that was not its first
        self.before_peek: int | None = None  # the position, if a peek was the last to move it

    def begin(self) -> int:
        """Start a pass, and return the position that it found."""
        if self.spent:  # `zip` and counted `next` calls never ask past the end
            self.finish(self.epoch)
        self.forget_peek()
        found, self.position = self.position, self.start
        return found

    def reach(self, epoch: int, before: int, position: int, end: int) -> None:
        """Note that a batch has been delivered, unless `epoch` has been left."""
        if epoch == self.epoch:
            self.position, self.spent = position, position == end and before > self.start
            self.before_peek = None

    def forget_peek(self) -> None:
        """Go back before a batch that was only looked at."""
        if self.before_peek is not None:
            self.position, self.before_peek = self.before_peek, None

    def finish(self, epoch: int) -> None:
        """Move on, unless `epoch` has been left already."""
        if epoch == self.epoch:
            self.epoch, self.start, self.position, self.within = epoch + 1, 0, 0, None
            self.spent, self.before_peek = False, None

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epochs still to do below `n`, moving on after each."""
        n = integer("n", n)
        if self.spent:
            self.begin()
        while (epoch := self.epoch) < n:
            yield epoch
            self.finish(epoch)

    def state(self) -> dict[str, Any]:
        """Return the stored form."""
        place = {"seed": self.seed, "epoch": self.epoch, "position": self.position}
        within = self.within if self.position else None
        return {"version": VERSION, **self.identity, **place, "within": within}

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a state that is not of this data and this kind of order."""
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"A loader state is a dict, not a {type(state).__name__}.")
        if state.get("version", VERSION) != VERSION:
            raise ArgumentError(
                f"The loader state has format version {state['version']!r}, and this hpcload "
                f"reads version {VERSION}. Upgrade hpcload."
            )
        if missing := [key for key in self.state() if key not in state]:
            raise ArgumentError(f"This is no loader state: it lacks {', '.join(missing)}.")
        for key, ours in self.identity.items():
            if state[key] != ours:
                other = "kind of order" if key == "shuffle" else "data set"
                raise ArgumentError(
                    f"The state is of another {other}: its {key} is {state[key]!r}, not {ours!r}."
                )
        integer("seed", state["seed"], 0, _MOST)
        integer("epoch", state["epoch"])
        most = 2**63 - 1 if state["within"] else self.identity["length"]
        integer("position", state["position"], 0, most)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go to a state that `check` has passed, taking its seed."""
        self.seed, self.epoch, self.within = (
            int(state["seed"]),
            int(state["epoch"]),
            state["within"],
        )
        self.start = self.position = int(state["position"])
        self.restores += 1
        self.spent, self.before_peek = False, None
