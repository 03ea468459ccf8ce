"""Small stand-ins for arrays, from which the distance between two arrays can be told.

A sketch is a random linear map of the elements to a few hundred numbers. So those of an array's
pieces add up to that of the whole, and distances are kept to within about a tenth.

The probe makes them in each rank, and `cli.verify.compare` compares them.
"""

import functools
import numbers as abstract
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.trees.arrays import dtype_name, is_array, numbers, sharded
from hpcload.trees.pieces import Box, Piece, Sharded

_WIDTH = 251  # a prime, so that no axis of a model's tensors falls in line with it
_LONGEST_TEXT = 60


class Sketch(NamedTuple):
    """`values` are empty for what is no number. Those of a `partial` one add up over the ranks."""

    dtype: str
    shape: list[int]
    values: list[float]
    digest: int  # of this rank's bits
    partial: bool = False
    text: str = ""  # of a single value


def _weights(count: int) -> NDArray[np.float64]:
    """Return the start of one fixed sequence of numbers that are about 1 or -1."""
    words = np.random.PCG64(0).random_raw(count)
    sizes = 0.9 + 0.2 * (words / 2.0**64)  # unequal, so that equal elements never cancel
    return np.where(words & np.uint64(1), sizes, -sizes)


_cached_weights = functools.lru_cache(16)(_weights)


def _real(array: NDArray[Any]) -> NDArray[Any]:
    """Return the elements as finite real numbers, in C order."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    if flat.dtype.kind == "f" and not np.isfinite(flat).all():
        flat = np.nan_to_num(flat, posinf=0, neginf=0)
    return flat


def _fold(array: NDArray[Any]) -> NDArray[np.float64]:
    flat = _real(array)
    if len(flat) <= _WIDTH:
        return flat.astype(np.float64)
    rows = len(flat) // _WIDTH
    table = flat[: rows * _WIDTH].reshape(rows, _WIDTH)
    folded: NDArray[np.float64] = np.einsum("i,ij->j", _cached_weights(rows), table)
    rest = flat[rows * _WIDTH :]
    folded[: len(rest)] += rest
    return folded


def assemble(shape: Sequence[int], pieces: Sequence[Piece]) -> NDArray[Any]:
    """Return an array that holds `pieces`, which are NumPy's, and zeros elsewhere."""
    whole = np.zeros(shape, pieces[0].values.dtype)
    for offset, values in pieces:
        whole[Box(offset, values.shape).slices()] = values
    return whole


def _of_pieces(value: Sharded) -> Sketch:
    pieces = [Piece(offset, numbers(values)) for offset, values in value.pieces]
    if not pieces:
        return Sketch(value.dtype, list(value.shape), [], 0, partial=True)
    return _of_array(value.dtype, assemble(value.shape, pieces))._replace(partial=True)


def _of_array(dtype: str, array: NDArray[Any]) -> Sketch:
    digest = xxhash.xxh3_64_intdigest(array.tobytes())
    values = []
    if array.dtype.kind in "biufc":
        values = _fold(array).tolist()
    text = ""
    if array.size == 1 and array.dtype.kind == "f":
        text = f"{array.item():.7g}"
    return Sketch(dtype, list(array.shape), values, digest, text=text)


def sketch(value: Any) -> Sketch:
    """Return the sketch of an array of any library, whole or sharded, or of a plain value."""
    if is_array(value) or isinstance(value, Sharded):
        pieces = sharded(value)
        if pieces is not None:
            return _of_pieces(pieces)
        return _of_array(dtype_name(value), np.asarray(numbers(value)))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, abstract.Real) and not isinstance(value, bool):
        return _of_array("float64", np.array(value, np.float64))._replace(text=f"{value:.9g}")
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    text = repr(value)
    digest = xxhash.xxh3_64_intdigest(text.encode())
    return Sketch(type(value).__name__, [], [], digest, text=text[:_LONGEST_TEXT])


def sketch_rows(rows: Any, samples: Sequence[int]) -> Sketch:
    """Return a rank's part of the sketch of a global batch's field, whoever holds which rows."""
    values = np.zeros(_WIDTH)
    dtype = ""
    digest = xxhash.xxh3_64()
    for place, sample in enumerate(samples):
        row = rows[place]
        dtype = dtype_name(row)
        array = np.asarray(numbers(row))
        digest.update(array.tobytes())
        if array.dtype.kind in "biufc":
            folded = _fold(array)
            values[(sample + np.arange(len(folded))) % _WIDTH] += folded
    return Sketch(dtype, [], values.tolist() if samples else [], digest.intdigest(), partial=True)
