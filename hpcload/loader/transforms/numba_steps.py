"""Random crop and flip once more, for users' Numba kernels to call. The results are the same."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Transform = Callable[[Any, np.random.Generator], Any]


def crop_for(height: int, width: int, padding: int, first: bool) -> Transform:
    """Return the Python of a crop."""

    def crop(image: Any, rng: Any) -> Any:
        if image.ndim < 2:
            raise ValueError("random_crop needs an image with a height and a width")
        whole = np.ascontiguousarray(image)
        if first:
            rows, columns = image.shape[-2], image.shape[-1]
            out = np.zeros(image.shape[:-2] + (height, width), image.dtype)  # noqa: RUF005
        else:
            rows, columns = image.shape[0], image.shape[1]
            out = np.zeros((height, width) + image.shape[2:], image.dtype)  # noqa: RUF005
        if height > rows + 2 * padding or width > columns + 2 * padding:
            raise ValueError("the crop is larger than the padded image")
        top = int(rng.random() * (rows + 2 * padding - height + 1)) - padding
        left = int(rng.random() * (columns + 2 * padding - width + 1)) - padding
        others = out.size // (height * width)
        planes, depth = (others, 1) if first else (1, others)
        source = whole.reshape(planes, rows, columns * depth)
        target = out.reshape(planes, height, width * depth)
        start, stop = max(left, 0), min(left + width, columns)
        for plane in range(planes if start < stop else 0):
            for y in range(max(top, 0), min(top + height, rows)):
                given = source[plane, y, start * depth : stop * depth]
                taken = target[plane, y - top, (start - left) * depth :]
                for x in range(len(given)):
                    taken[x] = given[x]
        return out

    return crop


def flip_for(probability: float, first: bool) -> Transform:
    """Return the Python of a flip."""

    def flip(image: Any, rng: Any) -> Any:
        if image.ndim < 2:
            raise ValueError("random_flip needs an image with a height and a width")
        whole = np.ascontiguousarray(image)
        if rng.random() >= probability or whole.size == 0:
            return whole
        columns = image.shape[-1] if first else image.shape[1]
        depth = 1 if first else whole.size // (image.shape[0] * columns)
        out = np.empty_like(whole)
        source, target = whole.reshape(-1, columns * depth), out.reshape(-1, columns * depth)
        for y in range(len(source)):
            given, taken = source[y], target[y]
            # Unsigned indices need no test for wrapping round, and a constant depth vectorises.
            if depth == 1:
                for x in range(columns):
                    taken[x] = given[np.uint64(columns - 1 - x)]
            elif depth == 3:
                for x in range(columns):
                    for c in range(3):
                        taken[np.uint64(3 * x + c)] = given[np.uint64(3 * (columns - 1 - x) + c)]
            else:
                for x in range(columns):
                    for c in range(depth):
                        taken[depth * x + c] = given[depth * (columns - 1 - x) + c]
        return out

    return flip


@functools.cache
def compiled(make: Callable[..., Transform], *arguments: Any) -> Transform:
    """Return one kernel for each crop or flip, so that it is compiled once."""
    import numba

    kernel: Transform = numba.njit(nogil=True)(make(*arguments))
    return kernel
