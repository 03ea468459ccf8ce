"""The `ArrayKind` of NumPy."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAME = "array"


def dtype_name(x: Any) -> str:
    return str(x.dtype.name)


def flaw(x: Any, writable: bool) -> str:
    if isinstance(x, np.ma.MaskedArray):
        return "is masked. Give its plain values"
    if x.dtype.hasobject:
        return "must be an array of numbers, not an array of objects"
    return "is changed in place, but it is read-only" if writable and not x.flags.writeable else ""


def numbers(x: Any) -> NDArray[Any]:
    array = np.asarray(x)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # as JAX's bfloat16


def bits(x: Any) -> NDArray[np.uint8]:
    return np.ascontiguousarray(x, x.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def elements(x: Any, start: int, stop: int) -> NDArray[np.uint8]:
    flat = np.asarray(x).reshape(-1) if x.flags.c_contiguous else x.flat
    return np.asarray(flat[start:stop]).view(np.uint8)


def to_host(x: Any) -> tuple[Any, Any]:
    return x, None


def from_host(host: Any, note: Any) -> Any:
    return host


def strides(x: Any) -> tuple[int, ...] | None:
    return None if x.flags.c_contiguous else x.strides


def in_order(x: Any, axes: list[int]) -> Any:
    return np.ascontiguousarray(x.transpose(axes)).transpose(np.argsort(axes))


def empty(shape: tuple[int, ...], dtype: Any, memory: NDArray[np.uint8] | None = None) -> Any:
    return np.ndarray(shape, dtype if memory is None else dtype.newbyteorder("="), memory)


def restore(x: Any, source: Any) -> Any:
    x[...] = source
    return x


def is_sharded(x: Any) -> bool:
    return False


def sharded(x: Any) -> None:
    return None


def identity(x: Any) -> Hashable:
    return x.__array_interface__["data"][0], x.dtype, x.shape, x.strides


def once_a_node(x: Any) -> bool:
    return False


def device_hash(x: Any) -> None:
    return None
