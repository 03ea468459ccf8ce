"""The options that give one number for each sample: `weights` and `cost`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, amount, choice
from hpcload.store.rows import Rows
from hpcload.store.samples import unmasked
from hpcload.store.schema import PIECE_ROWS, Name, cuts, raw
from hpcload.trees.arrays import numbers


def _per_sample(what: str, given: Any, n: int) -> NDArray[Any]:
    """Return `n` finite numbers of 0 or more. An array is not copied."""
    unmasked(what, given)
    try:
        values = numbers(given)
    except ValueError:  # rows of different lengths
        values = np.empty(0, object)
    if values.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"{what} must be one number a sample, not {given!r:.80}.")
    if values.shape != (n,):
        raise ArgumentError(
            f"{what} must have one number for each of the {n:,} samples, not shape {values.shape}."
        )
    if n and not 0 <= values.min() <= values.max() < np.inf:
        index = np.argmin((values >= 0) & (values < np.inf))
        raise ArgumentError(
            f"{what} must be finite and not negative, but sample {index:,} has {values[index]}."
        )
    return values


def _digest(values: NDArray[Any]) -> str:
    """Return a hash by which ranks and stored states compare the numbers."""
    hashed = xxhash.xxh3_64()
    for start, stop in cuts(0, len(values), PIECE_ROWS):
        hashed.update(raw(values[start:stop].astype(np.float64)).data)
    return hashed.hexdigest()


class Weights:
    """`weights`, checked. `name` is equal for equal weights."""

    def __init__(self, weights: Any, n: int) -> None:
        self.values = _per_sample("weights", weights, n)
        if not self.values.any():
            raise ArgumentError("The weights are all 0. Some sample needs one above 0.")
        self.name = f"weights {_digest(self.values)}"

    def __repr__(self) -> str:
        return repr(self.name)


class Cost:
    """`cost` and `micro_batch_cost`, checked. Its `repr` is equal for equal costs.

    `values` is a function, since only one rank of a node needs to read a field's lengths.
    """

    values: Callable[[], NDArray[Any]]

    def __init__(self, data: Any, cost: Any, budget: Any) -> None:
        if cost is None:
            raise ArgumentError("micro_batch_cost needs cost=, such as the name of a ragged field.")
        self.budget = None
        if budget is not None:
            self.budget = amount("micro_batch_cost", budget)
        if isinstance(cost, Name):
            _check_cost_field(data, cost)
            self.values = lambda: data.lengths(cost)
            self._name = repr(cost)
        else:
            given = _per_sample("cost", cost, len(data))
            self.values = lambda: given
            self._name = _digest(given)

    def __repr__(self) -> str:
        return f"{self._name} under {self.budget}"


def _check_cost_field(data: Any, name: Name) -> None:
    if not isinstance(data, Rows):
        raise ArgumentError(f"cost={name!r} names a field, which only a Store has. Give numbers.")
    info = data.schema[choice("cost", name, data.schema)]
    if not info.ragged:
        raise ArgumentError(
            f"cost names a ragged field, whose lengths it takes, but {name!r} is {info}. "
            f"For its values give store.column({name!r})."
        )
