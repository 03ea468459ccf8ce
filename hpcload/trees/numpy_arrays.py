"""The `ArrayKind` of NumPy."""

import importlib
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError

NAME = "array"
_X87_MANTISSA_BITS = 63
_X87_BYTES = 10


def dtype_named(name: str) -> np.dtype[Any]:
    """Return a dtype of NumPy, or one such as bfloat16 that ml_dtypes adds to it."""
    try:
        return np.dtype(name)
    except TypeError:
        importlib.import_module("ml_dtypes")
        return np.dtype(name)


def dtype_name(x: Any) -> str:
    return str(x.dtype.name)


def flaw(x: Any, writable: bool) -> str:
    if isinstance(x, np.ma.MaskedArray):
        return "is masked. Give its plain values"
    if x.dtype.hasobject:
        return "must be an array of numbers, not an array of objects"
    if writable and not x.flags.writeable:
        return "is changed in place, but it is read-only"
    return ""


def numbers(x: Any) -> NDArray[Any]:
    array = np.asarray(x)
    if array.dtype.isbuiltin == 2:  # a dtype that another library has added, such as bfloat16
        return array.astype(np.float32)
    return array


def bits(x: Any) -> NDArray[np.uint8]:
    return np.ascontiguousarray(x, x.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def elements(x: Any, start: int, stop: int) -> NDArray[np.uint8]:
    flat = x.flat
    if x.flags.c_contiguous:
        flat = np.asarray(x).reshape(-1)
    return np.asarray(flat[start:stop]).view(np.uint8)


def to_host(x: Any) -> tuple[Any, Any]:
    return x, None


def from_host(host: Any, note: Any) -> Any:
    return host


def strides(x: Any) -> tuple[int, ...] | None:
    if x.flags.c_contiguous:
        return None
    return tuple(x.strides)


def in_order(x: Any, axes: list[int]) -> Any:
    return np.ascontiguousarray(x.transpose(axes)).transpose(np.argsort(axes))


def empty(shape: tuple[int, ...], dtype: Any, memory: NDArray[np.uint8] | None = None) -> Any:
    if isinstance(dtype, str):
        dtype = dtype_named(dtype)
    if memory is not None:
        dtype = dtype.newbyteorder("=")
    return np.ndarray(shape, dtype, memory)


def restore(x: Any, source: Any) -> Any:
    x[...] = source
    if structure(x) and structure(source):  # assigning leaves out what is under the mask
        x.data[...] = source.data
        x.fill_value = source.fill_value
    return x


def structure(x: Any) -> str:
    if isinstance(x, np.ma.MaskedArray):
        return "masked"
    return ""


def is_random_key(x: Any) -> bool:
    return False


def take_apart(x: Any) -> dict[str, Any]:
    if x.dtype.hasobject:
        raise ArgumentTypeError("is an array of objects")
    if structure(x):
        # Reading `fill_value` sets it, and the default may not fit the dtype.
        fill_value = np.asarray(x.view().fill_value)
        return {"data": x.data, "mask": np.ma.getmaskarray(x), "fill_value": fill_value}
    dense = np.array(x, order="C")
    data = dense.reshape(-1).view(np.uint8)
    if x.dtype.char in "gG" and np.finfo(x.dtype).nmant == _X87_MANTISSA_BITS:
        # The padding holds stray bytes, which would make equal replicas differ.
        data.reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_BYTES:] = 0
    dtype: Any = x.dtype.name
    if x.dtype.isbuiltin != 2:
        dtype = np.lib.format.dtype_to_descr(x.dtype)
    return {"bytes": data, "dtype": dtype, "shape": x.shape}


def put_together(parts: dict[str, Any]) -> Any:
    if "mask" in parts:
        masked: Any = np.ma.MaskedArray(parts["data"], parts["mask"])
        if parts["fill_value"].tobytes() != np.asarray(masked.fill_value).tobytes():
            masked.fill_value = parts["fill_value"]
        return masked
    if isinstance(parts["dtype"], str):
        dtype = dtype_named(parts["dtype"])
    else:
        dtype = np.lib.format.descr_to_dtype(parts["dtype"])
    return np.ndarray(parts["shape"], dtype, parts["bytes"])


def training_role(x: Any) -> None:
    return None


def device_of(x: Any) -> str:
    return "cpu"


def on_device(x: Any, device: str) -> Any:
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
