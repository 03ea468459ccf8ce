"""The numbers that keep a loader's random streams apart.

A key is a pure function of a seed, an epoch, a purpose and a sample: see `kernels.keyed_random`.
Two uses with one purpose would draw the same numbers, so all purposes are declared here.
Stored loader states depend on those of the orders.

The loader's orders, its micro-batches and the seeding of data sets use them, on any thread.
"""

import enum

import xxhash

_FIRST_FIXED = 2**32  # those below are the transforms'
_FIRST_OWN_GENERATOR = 2**33


@enum.unique
class Purpose(enum.IntEnum):
    """The purposes that do not depend on a name."""

    SHARD_ORDER = _FIRST_FIXED
    MICRO_BATCH = _FIRST_FIXED + 1
    BLOCK_ORDER = _FIRST_FIXED + 2
    SOURCE_ORDER = _FIRST_FIXED + 3
    WEIGHTED_DRAW = _FIRST_FIXED + 4
    PYTHON_GENERATOR = _FIRST_FIXED + 5
    # NumPy and PyTorch take different halves of one key, so their seeds are independent.
    ARRAY_GENERATORS = _FIRST_FIXED + 6


def of_transform(field: object) -> int:
    """Return the purpose of the transforms of a field, or of a tuple of fields."""
    return xxhash.xxh32_intdigest(repr(field).encode())


def of_own_generator(name: str) -> int:
    """Return the purpose of a generator that a data set or a transform holds."""
    return _FIRST_OWN_GENERATOR + xxhash.xxh32_intdigest(name.encode())
