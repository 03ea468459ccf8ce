"""Run a chain of Numba transforms over many rows in one call, without the GIL."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

Kernel = Callable[..., Any]


def _then(first: Kernel, second: Kernel) -> Kernel:
    return numba.njit(lambda row, rng: second(first(row, rng), rng))  # type: ignore[no-any-return]


@functools.lru_cache(64)
def compile_chain(kernels: tuple[Kernel, ...]) -> tuple[Kernel, Kernel]:
    """Return the chain as a function of one row, and as a loop over rows.

    The loop keeps the position of its current row in `at[0]`, for error messages. It returns false
    at a result whose shape is not that of a row of `out`.
    """
    chain = functools.reduce(_then, kernels)

    def one(source: Any, row: Any, rng: Any) -> Any:
        return np.asarray(chain(source[row : row + 1].copy()[0], rng))

    single = numba.njit(nogil=True)(one)

    def many(source: Any, rows: Any, keys: Any, key: Any, rng: Any, out: Any, at: Any) -> bool:
        width = out.size // max(len(out), 1)
        flat = out.reshape(-1)
        for i in range(len(rows)):
            at[0] = i
            key[0] = keys[i]
            result = single(source, rows[i], rng)
            if result.shape != out.shape[1:]:
                return False
            values = result.ravel()
            target = flat[i * width : (i + 1) * width]
            for j in range(width):  # vectorised, unlike Numba's slice assignment
                target[j] = values[j]
        return True

    return single, numba.njit(nogil=True)(many)
