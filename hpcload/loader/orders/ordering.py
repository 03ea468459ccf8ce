"""The interface of a way to order the samples. A new one is a subclass and a line in `choice`."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpcload.errors import ArgumentError
from hpcload.loader.batching import Batching, divide_up
from hpcload.loader.orders.order import Order
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.stored import Saved
from hpcload.store.schema import Indices


class Restored(NamedTuple):
    """The outcome of restoring a loader's state."""

    saved: Saved  # moved to its epoch's end, if the epoch is now shorter than the position
    changes: dict[str, Any]  # how a mixture's sources differ from the saved ones, for a run's log
    codes: tuple[str, ...] | None = None  # the categories of "source", if their codes have moved


class Ordering(abc.ABC):
    """Gives the `Order` of each epoch, and keeps its own part of a loader's state.

    The loader makes it on every rank, without communication, and then calls `set_up`. All methods
    but `block_numbers` are called by the thread that uses the loader.
    """

    kind: bool | str  # stored in states, so that one of another ordering is refused
    repeats_samples = False  # whether its orders consist of draws
    is_predictable = True  # whether a later epoch's order can be had with no side effect

    def set_up(self) -> None:  # noqa: B027 - most have nothing to do
        """Do any preparation that needs the other ranks. Collective."""

    @abc.abstractmethod
    def length(self, batching: Batching) -> int:
        """Return the number of positions in a whole epoch."""

    def stride(self, batching: Batching) -> int:
        """Return the number of positions in a step."""
        return batching.total

    def steps(self, batching: Batching) -> int:
        """Return the number of steps in a whole epoch."""
        if batching.drop_last:
            return self.length(batching) // self.stride(batching)
        return divide_up(self.length(batching), self.stride(batching))

    def check(self, batching: Batching) -> None:  # noqa: B027
        """Raise ArgumentError for batch sizes that it cannot serve."""

    def speed_warnings(self, nodes: int) -> list[str]:
        """Return warnings that the order will make reading slow."""
        return []

    @abc.abstractmethod
    def order(self, walk: Pass) -> Order:
        """Return the order of a pass's epoch. Collective, unless it `is_predictable`.

        If positions depend on more than the seed and the epoch, it must call `pin`.
        """

    def note_end(self, walk: Pass, end: int) -> None:  # noqa: B027
        """Note at which position a pass will end, which `drop_last` may bring forward."""

    def signature(self, epoch: int) -> object:
        """Return whatever sets an epoch's order beside the seed and the name given to `pin`.

        Ranks share assignments only if the `repr` of this is equal.
        """
        return None

    def block_round(self) -> int:
        """Return how many positions it takes for every lane to finish a block; 0 with no blocks."""
        return 0

    def block_numbers(self, samples: Indices) -> Indices:
        """Return numbers that are equal for the samples of one block. Any thread may call it."""
        return samples

    def source_passes(self, epoch: int, position: int) -> dict[str, float]:
        """Return how often each source of a mixture has been read through."""
        return {}

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        """Return the entries that it adds to a loader's state. They are equal on all ranks."""
        return {}

    def migrate(self, state: Mapping[str, Any], batching: Batching) -> Mapping[str, Any]:
        """Return a stored state in the form in which the loader can check and decode it."""
        return state

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        """Undo `state`. `saved` is the decoded position. Raises ArgumentError for a misfit."""
        return Restored(saved, {})


def pin(walk: Pass, name: str) -> None:
    """Record that a pass's position counts within the order of this name.

    Raises ArgumentError if the pass was restored in the middle of another order.
    """
    if walk.position:
        check_same_order(walk.within, name)
    walk.within = name


def check_same_order(stored: Any, name: str) -> None:
    """Refuse to go on in the middle of an epoch under another order."""
    if stored != name:
        raise ArgumentError(
            f"The state stands within an epoch over {stored}, but this loader has {name}, so "
            "samples would be lost. Resume as before, or from an epoch's start."
        )
