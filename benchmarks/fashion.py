"""Fashion-MNIST for the peers, read without hpcload."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import FASHION

MEAN, STD = 73.0, 90.0
Array = NDArray[Any]


def _read(stem: str, header: int) -> Array:
    data = gzip.decompress(next(Path(FASHION).glob(f"{stem}*.gz")).read_bytes())
    return np.frombuffer(data, np.uint8, offset=header).copy()


def arrays() -> tuple[Array, Array]:
    """Return the training images, flattened, and their labels."""
    return _read("train-images", 16).reshape(-1, 784), _read("train-labels", 8).astype(np.int64)


def scaled(x: Array) -> Array:
    """Normalise, in the fewest passes that NumPy allows."""
    x = x.astype(np.float32)
    x -= MEAN
    x *= 1 / STD
    return x


def take_loop(
    x: Array, y: Array, rng: np.random.Generator, batch: int, rank: int = 0, size: int = 1
) -> Iterator[tuple[Array, Array]]:
    """Yield a rank's batches of one shuffled epoch."""
    order = rng.permutation(len(x))[rank::size]
    for start in range(0, len(order), batch):
        rows = order[start : start + batch]
        yield x.take(rows, 0), y.take(rows)
