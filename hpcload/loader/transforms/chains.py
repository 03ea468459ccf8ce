"""The user's transforms, and their random numbers, which depend on (seed, epoch, sample) alone."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError, DataError
from hpcload.kernels.keyed_random import KeyedBits, keys
from hpcload.store.schema import FieldInfo, Indices, Name

Chain = tuple[Callable[..., Any], ...]


class _Draws(threading.local):
    def __init__(self) -> None:
        bits = KeyedBits()
        self.key, self.rng = bits.key, np.random.Generator(bits)


draws = _Draws()


def keys_for(seed: int, epoch: int, field: Name | None, indices: Indices) -> NDArray[np.uint64]:
    """Return the key of each sample's random numbers for one field, or for the whole sample."""
    return keys(seed, epoch, xxhash.xxh32_intdigest(repr(field).encode()), indices)


def _for_numba(value: Any) -> Any:
    """Return a tensor or an image as an array, and refuse the dtype that Numba lacks."""
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        value = value if isinstance(value, np.generic) else np.asarray(value)
        if value.dtype == np.float16:
            raise DataError("Numba has no float16. Convert the row first, in a Python transform.")
    return value


def apply(chain: Chain, key: np.uint64, value: Any) -> Any:
    """Run a chain of transforms on one value."""
    draws.key[0] = key
    for transform in chain:
        if _is_compiled(transform):
            value = _for_numba(value)
        value = transform(value, draws.rng)
    return value


def _is_compiled(transform: Any) -> bool:
    return hasattr(transform, "nopython_signatures")  # without importing Numba


def takes_whole(form: FieldInfo, chain: Chain) -> bool:
    """Tell whether a chain can run over many rows of a field in one compiled call."""
    return not form.ragged and form.dtype != np.float16 and all(map(_is_compiled, chain))


def chains(transform: Any) -> dict[Name | None, Chain]:
    """Check the loader's `transform` argument. The key None stands for the whole sample."""
    if transform is None:
        return {}
    found = {}
    for name, given in transform.items() if isinstance(transform, Mapping) else [(None, transform)]:
        chain = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(map(callable, chain)):
            raise ArgumentTypeError(
                f"A transform is a function of (value, rng), or a list of them, not {given!r}."
            )
        if chain:
            found[name] = chain
    return found
