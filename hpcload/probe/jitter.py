"""Perturb arrays by a rounding error, to measure how far training amplifies such errors.

`loader.probed` applies it to the fields of each batch, in a control launch only.
"""

from typing import Any

import numpy as np

from hpcload.trees.arrays import dtype_name, is_array, numbers, restore

_UNITS = 2  # in the last place


def jitter(value: Any) -> None:
    """Move each element of a writable array of float32 or float64 a little, up or down."""
    if not is_array(value) or dtype_name(value) not in ("float32", "float64"):
        return
    array = numbers(value)
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return
    upwards = np.random.PCG64(0).random_raw(array.size).reshape(array.shape) % 2 == 0
    change = _UNITS * np.finfo(array.dtype).eps * np.where(upwards, 1, -1)
    # Whole numbers may be labels or masks, and are never rounded.
    moved = np.where(array == np.round(array), array, array * (1 + change))
    restore(value, moved.astype(array.dtype))
