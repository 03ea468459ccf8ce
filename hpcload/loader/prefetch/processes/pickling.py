"""Objects between a rank and its own workers: a pickle, with the large arrays beside it."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

Part = memoryview

_BESIDE = 1 << 15  # bytes from which an array is worth a part of its own


def _remapped(path: str, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    with open(path, "rb") as file:
        # Read-only, since a private map that may be written counts as committed memory.
        whole = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return np.ndarray(shape, dtype, whole, offset, strides)


def _mapped_file(array: Any) -> tuple[Any, ...] | None:
    """Return how to map an array again, if it is a view of a file that `np.memmap` only reads."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename and root.mode in ("r", "r+", "w+")):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    where = os.fspath(root.filename), offset, array.dtype, array.shape, array.strides
    return (_remapped, where) if array.size and os.path.exists(root.filename) else None


def _tensor(array: Any, dtype: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).view(dtype)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes the classes and functions of `__main__` by value, so that no worker runs the script."""

    special: Callable[[Any], tuple[Any, ...] | None]

    def reducer_override(self, value: Any) -> Any:
        if reduced := self.special(value):
            return reduced
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not value.requires_grad:
            try:  # PyTorch's own way copies all the storage, of which this may be a small view
                half = value.dtype == torch.bfloat16
                return _tensor, ((value.view(torch.int16) if half else value).numpy(), value.dtype)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def mapped_files(value: Any) -> tuple[Any, ...] | None:
    """A `special` for `pack` that leaves the arrays of `np.memmap` in their files."""
    return _mapped_file(value) if type(value) in (np.ndarray, np.memmap) else None


def pack(
    value: Any, special: Callable[[Any], tuple[Any, ...] | None] = lambda _: None
) -> list[Part]:
    """Return the pickle, then the arrays, uncopied. `special` may reduce an object its own way."""
    stream, parts = io.BytesIO(), []

    def within(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _BESIDE):
            parts.append(buffer.raw())
        return small

    pickler = _Pickler(stream, 5, within)
    pickler.special = special
    pickler.dump(value)
    return [stream.getbuffer(), *parts]


def unpack(parts: Sequence[Any]) -> Any:
    """Undo `pack`. The arrays are views of the parts."""
    return pickle.loads(parts[0], buffers=parts[1:])
