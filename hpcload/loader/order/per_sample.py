"""Check an argument that has one number a sample."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.store.samples import unmasked
from hpcload.store.schema import raw
from hpcload.trees.arrays import numbers


def per_sample(what: str, given: Any, n: int) -> NDArray[Any]:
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


def digest(values: NDArray[Any]) -> str:
    """Return a hash by which ranks and stored states compare the numbers."""
    hashed = xxhash.xxh3_64()
    for start in range(0, len(values), 1 << 16):
        hashed.update(raw(values[start : start + (1 << 16)].astype(np.float64)).data)
    return hashed.hexdigest()
