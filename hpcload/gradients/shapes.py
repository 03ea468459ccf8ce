"""The names and shapes of a model's arrays, and the check of gradients against them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.trees.arrays import by_name, dtype_name, is_flat, is_tree, named, numbers, to_host

_FLOATS = "float16", "bfloat16", "float32", "float64"


class Shapes:
    """`dtypes` are those that sums are held in: float64, or else float32."""

    def __init__(self, like: Any) -> None:
        arrays = named(like)
        if not arrays:
            raise ArgumentError("The dict of arrays is empty.")
        for name, array in arrays.items():
            if not isinstance(to_host(array), np.ndarray) or dtype_name(array) not in _FLOATS:
                raise ArgumentTypeError(
                    f"{name!r} must be a NumPy or JAX array of float16, bfloat16, float32 or "
                    f"float64, not {array.dtype}."
                )
        self.flat = is_flat(like)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.dtypes = {k: np.dtype(f"f{max(a.dtype.itemsize, 4)}") for k, a in arrays.items()}

    def known(self, names: Any) -> list[Any]:
        """Return `names` in our order, or refuse an unknown one."""
        for name in names:
            if name not in self.shapes:
                listed = ", ".join(map(repr, list(self.shapes)[:20]))
                raise ArgumentError(f"There is no array {name!r}. The names are {listed}.")
        return [name for name in self.shapes if name in names]

    def check(self, arrays: Any, *, whole: bool) -> dict[Any, NDArray[Any]]:
        """Return gradients in our order, or refuse them. If `whole`, none may be missing."""
        if not self.flat and is_tree(arrays):
            arrays = by_name(arrays)
        if not isinstance(arrays, Mapping):
            raise ArgumentTypeError(f"Gradients are a dict by name, not a {type(arrays).__name__}.")
        names: Any = self.shapes
        if arrays.keys() != names.keys():
            names = self.known(arrays)
            if whole or not names:
                missing = next(name for name in self.shapes if name not in arrays)
                raise ArgumentError(f"The gradient of {missing!r} is missing.")
        checked = {}
        for name in names:
            values = arrays[name]
            if type(values) is not np.ndarray:
                values = numbers(values)
            checked[name] = values
            if values.dtype.kind not in "fiu":
                raise ArgumentTypeError(f"The gradient of {name!r} is {values.dtype}, not real.")
            if values.shape != self.shapes[name]:
                raise ArgumentError(
                    f"The gradient of {name!r} has shape {values.shape}, not {self.shapes[name]}."
                )
        return checked
