"""Pickle objects for a rank's own workers, with large arrays as out-of-band buffers."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

_OUT_OF_BAND_BYTES = 1 << 15  # a smaller array is copied into the pickle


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
    if not array.size or not os.path.exists(root.filename):
        return None
    return _remapped, (os.fspath(root.filename), offset, array.dtype, array.shape, array.strides)


def _tensor(array: Any, dtype: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).view(dtype)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes the classes and functions of `__main__` by value, so that no worker runs the script."""

    special: Callable[[Any], tuple[Any, ...] | None]

    def reducer_override(self, value: Any) -> Any:
        reduced = self.special(value)
        if reduced:
            return reduced
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not value.requires_grad:
            try:  # PyTorch's own way copies all the storage, of which this may be a small view
                bits = value
                if value.dtype == torch.bfloat16:  # which NumPy lacks
                    bits = value.view(torch.int16)
                return _tensor, (bits.numpy(), value.dtype)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def mapped_files(value: Any) -> tuple[Any, ...] | None:
    """A `special` for `pack` that leaves the arrays of `np.memmap` in their files."""
    if type(value) in (np.ndarray, np.memmap):
        return _mapped_file(value)
    return None


def pack(
    value: Any, special: Callable[[Any], tuple[Any, ...] | None] = lambda _: None
) -> list[memoryview]:
    """Return the pickle, then the arrays, uncopied. `special` may reduce an object its own way."""
    stream = io.BytesIO()
    buffers = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _OUT_OF_BAND_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    pickler = _Pickler(stream, protocol=5, buffer_callback=is_in_band)
    pickler.special = special
    pickler.dump(value)
    return [stream.getbuffer(), *buffers]


def unpack(buffers: Sequence[Any]) -> Any:
    """Undo `pack`. The arrays are views of the buffers."""
    return pickle.loads(buffers[0], buffers=buffers[1:])
