"""The order of one epoch.

An order that repeats samples consists of *draws*. A draw is a sample's index plus a multiple of
the length of the data. Random numbers are keyed by the draw, so each repeat gets its own.
"""

from typing import Protocol

from hpcload.store.schema import Indices


class Order(Protocol):
    """An immutable map from positions to samples or draws. Any thread may index it."""

    def __len__(self) -> int: ...

    def __getitem__(self, positions: Indices, /) -> Indices:
        """Return an array of the same shape as `positions`, which are all valid."""


class InOrder:
    """The samples 0 to n - 1, unshuffled."""

    def __init__(self, n: int) -> None:
        self._n = n

    def __len__(self) -> int:
        return self._n

    def __getitem__(self, positions: Indices) -> Indices:
        return positions


def as_draws(samples: Indices, repeats: Indices, length: int) -> Indices:
    """Return draws from data of this `length`. `repeats` tells the draws of one sample apart."""
    most_repeats = (2**63 - 1) // max(length, 1)
    return samples + repeats % most_repeats * length
