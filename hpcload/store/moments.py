"""The mean and deviation of a field, with the same bits on any number of ranks.

The rows are cut into fixed pieces, whose moments are merged up a fixed binary tree, by the update
of Chan, Golub and LeVeque.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, choice, integer
from hpcload.kernels.shards import block
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Rows, Walk
from hpcload.store.schema import FieldInfo, Name

_PIECE_VALUES = 1 << 18
_PIECE_RAGGED_ROWS = 256


class _Moments(NamedTuple):
    """The moments of `pieces` pieces from `first` on: a node of the tree."""

    first: int
    pieces: int
    values: NDArray[Any]  # how many are not NaN
    mean: NDArray[Any]
    squares: NDArray[Any]  # the sum of squared distances from the mean

    @classmethod
    def of(cls, piece: int, rows: NDArray[Any], axes: tuple[int, ...]) -> "_Moments":
        x = rows.astype(np.float64)
        over: dict[str, Any] = {"axis": axes, "keepdims": True}
        missing = np.isnan(x)
        values = (~missing).sum(**over)
        # Shift by one of the values, so that a constant has a deviation of exactly 0.
        base = np.where(values, np.fmax.reduce(x, initial=-np.inf, **over), 0)
        x -= base
        x[missing] = 0
        mean = x.sum(**over) / np.maximum(values, 1)
        x -= mean
        x[missing] = 0
        return cls(piece, 1, values, base + mean, np.square(x, out=x).sum(**over))

    def __or__(self, other: "_Moments") -> "_Moments":
        values = self.values + other.values
        change = other.mean - self.mean
        share = other.values / np.maximum(values, 1)
        squares = self.squares + other.squares + change**2 * share * self.values
        pieces = self.pieces + other.pieces
        return _Moments(self.first, pieces, values, self.mean + change * share, squares)


def _extend(subtrees: list[_Moments], later: Iterable[_Moments]) -> list[_Moments]:
    """Append subtrees, and join any two that are siblings."""
    subtrees = list(subtrees)
    for node in later:
        while subtrees and subtrees[-1].pieces == node.pieces and node.first // node.pieces % 2:
            node = subtrees.pop() | node
        subtrees.append(node)
    return subtrees


def _kept_axes(name: Name, info: FieldInfo, keep: Any) -> list[int]:
    """Return the axes to keep, as axes of `info.shape`."""
    if info.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"Moments are of real numbers, but {name!r} is {info}.")
    ndim = len(info.shape) + info.ragged
    what = f"An axis to keep of {name!r}, which is {info},"
    given = keep if isinstance(keep, Iterable) else [keep]
    kept = {integer(what, axis, -ndim, ndim - 1) % ndim - info.ragged for axis in given}
    if -1 in kept:
        raise ArgumentError(f"Axis 0 of the ragged field {name!r} has any length, so cannot stay.")
    return sorted(kept)


@np.errstate(invalid="ignore", over="ignore")  # infinities are refused at the end
def moments(channel: Channel, rows: Rows, name: Name, keep: Any) -> tuple[Any, Any]:
    """Return the mean and the deviation, in a shape that broadcasts to a row. Collective."""
    what = "store.moments"
    with channel.together(what) as details:
        info = rows.schema[choice("The field", name, rows.schema)]
        kept = _kept_axes(name, info, keep)
        details.update(name=name, keep=kept, data=rows)
    axes = (0, *(1 + axis for axis in range(len(info.shape)) if axis not in kept))
    if info.ragged:
        step = _PIECE_RAGGED_ROWS
    else:
        step = max(_PIECE_VALUES * info.dtype.itemsize // max(info.width, 1), 1)

    def of_piece(piece: int, walk: Walk) -> _Moments:
        channel.beats += 1
        taken = rows.take(walk.next(step), False, [name])[name]
        if isinstance(taken, Ragged):
            return _Moments.of(piece, taken.values, axes)
        return _Moments.of(piece, taken, axes)

    with channel.together(what):
        piece_count = max(-(-len(rows) // step), 1)
        pieces = range(*block(piece_count, channel.size, channel.rank))
        walk = Walk(rows, range(len(rows))[pieces.start * step : pieces.stop * step], [name])
        mine = _extend([], (of_piece(piece, walk) for piece in pieces))
    whole = functools.reduce(_Moments.__or__, channel.merge(what, mine, _extend))
    if not whole.values.any():
        raise shared_by_all(DataError(f"field {name!r} has no values but NaN, so no moments."))
    std = np.sqrt(whole.squares / np.maximum(whole.values, 1))
    if not (np.isfinite(whole.mean) & np.isfinite(std)).all():
        raise shared_by_all(
            DataError(f"field {name!r} has infinite or huge values. Make them NaN, to skip them.")
        )
    shape = std.shape[1 + kept[0] :] if kept else ()
    return whole.mean.reshape(shape)[()], np.where(std, std, 1.0).reshape(shape)[()]
