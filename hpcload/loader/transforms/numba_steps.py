"""Let users' Numba kernels call `random_crop` and `random_flip`.

Numba cannot call a Python object, so each step has a small compiled wrapper. That draws the random
numbers and allocates the result. The work is done by the C functions of `kernels/images.pyx`.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcload.kernels import images

Transform = Callable[[Any, np.random.Generator], Any]

# Numba links to those functions by name, which unlike an address can be cached and pickled. Their
# names are made visible on import, since a kernel from Numba's cache runs none of the code below.
ctypes.CDLL(images.__file__, ctypes.RTLD_GLOBAL)


@functools.cache
def _layout_kernel(channels_first: bool) -> Any:
    """Return a kernel that gives an image's planes, rows, columns and bytes a pixel."""
    import numba

    def layout(image: Any) -> tuple[int, int, int, int]:
        rows_axis = image.ndim - 2 if channels_first else 0
        planes = 1
        for axis in range(rows_axis):
            planes *= image.shape[axis]
        depth = image.itemsize
        for axis in range(rows_axis + 2, image.ndim):
            depth *= image.shape[axis]
        return planes, image.shape[rows_axis], image.shape[rows_axis + 1], depth

    return numba.njit(inline="always")(layout)


@functools.cache
def crop_kernel(height: int, width: int, padding: int, channels_first: bool) -> Transform:
    """Return `random_crop` as a Numba kernel. Cached, so that it is compiled once."""
    import numba
    from numba.types import ExternalFunction, float64, int64, intc, voidptr

    signature = intc(voidptr, *[int64] * 7, float64, float64, voidptr)
    crop_image = ExternalFunction("hpcload_crop_image", signature)
    layout_of = _layout_kernel(channels_first)

    def crop(image: Any, rng: Any) -> Any:
        if image.ndim < 2:
            raise ValueError("random_crop needs an image with a height and a width")
        source = np.ascontiguousarray(image)
        if channels_first:
            out = np.empty(image.shape[:-2] + (height, width), image.dtype)  # noqa: RUF005
        else:
            out = np.empty((height, width) + image.shape[2:], image.dtype)  # noqa: RUF005
        planes, rows, columns, depth = layout_of(source)
        y = rng.random()
        x = rng.random()
        fits = crop_image(
            source.ctypes, planes, rows, columns, depth, height, width, padding, y, x, out.ctypes
        )
        if not fits:
            raise ValueError("the crop is larger than the padded image")
        return out

    kernel: Transform = numba.njit(nogil=True)(crop)
    return kernel


@functools.cache
def flip_kernel(probability: float, channels_first: bool) -> Transform:
    """Return `random_flip` as a Numba kernel. Cached, so that it is compiled once."""
    import numba
    from numba.types import ExternalFunction, int64, void, voidptr

    flip_image = ExternalFunction("hpcload_flip_image", void(voidptr, *[int64] * 4, voidptr))
    layout_of = _layout_kernel(channels_first)

    def flip(image: Any, rng: Any) -> Any:
        if image.ndim < 2:
            raise ValueError("random_flip needs an image with a height and a width")
        source = np.ascontiguousarray(image)
        if rng.random() >= probability:
            return source
        out = np.empty_like(source)
        planes, rows, columns, depth = layout_of(source)
        flip_image(source.ctypes, planes, rows, columns, depth, out.ctypes)
        return out

    kernel: Transform = numba.njit(nogil=True)(flip)
    return kernel
