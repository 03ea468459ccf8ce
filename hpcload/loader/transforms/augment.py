"""The built-in steps for a loader's `transform`."""

import math
from typing import Any

from hpcload.errors import ArgumentError, ArgumentTypeError, amount, choice, integer
from hpcload.loader.transforms.decoder import CHANNELS, pillow
from hpcload.loader.transforms.steps import Kind, Step

_LONGEST_SIDE = 2**24  # keeps the kernels' arithmetic on pixel coordinates exact


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of numbers, not {value!r}.")
    return value[0], value[1]


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, tuple | list):
        height, width = _pair("size", size)
    else:
        height = width = size
    return integer("size", height, 1, _LONGEST_SIDE), integer("size", width, 1, _LONGEST_SIDE)


def _bounds(name: str, value: Any, zero: bool = False) -> tuple[float, float]:
    least, most = (amount(name, each, zero=zero) for each in _pair(name, value))
    if least > most:
        raise ArgumentError(f"{name} must be (least, most), not {value!r}.")
    return least, most


def decode_image(mode: str = "RGB", *, channels_first: bool = False) -> Step:
    """Return a transform from an image file's bytes to (height, width, channels) of uint8.

    `mode` is "RGB", "L" for grey, or "RGBA". "I;16" gives uint16, and is the only mode for grey
    files of more than 8 bits. With `channels_first`, here or on any built-in step that directly
    follows, the result is (channels, height, width). Needs the `images` extra.
    """
    pillow()
    return Step(Kind.DECODE, bool(channels_first), mode=choice("mode", mode, CHANNELS))


def random_resized_crop(
    size: int | tuple[int, int],
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    channels_first: bool = False,
) -> Step:
    """Return a transform that resizes a random window of a uint8 image to `size`, antialiased.

    `size` is a side, or (height, width). `scale` bounds the window's share of the area, and `ratio`
    its width over its height. Windows have the distribution of torchvision's `RandomResizedCrop`.
    """
    least, most = map(math.log, _bounds("ratio", ratio))
    return Step(
        Kind.RESIZED_CROP,
        bool(channels_first),
        *_sides(size),
        scale=_bounds("scale", scale, zero=True),
        log_ratio=(least, most),
    )


def center_crop(
    size: int | tuple[int, int], *, resize: int | None = None, channels_first: bool = False
) -> Step:
    """Return a transform that cuts `size` from the middle of an image. Zeros pad a smaller one.

    `resize` first brings the shorter side of a uint8 image to that length, antialiased.
    """
    shorter = 0
    if resize is not None:
        shorter = integer("resize", resize, 1, _LONGEST_SIDE)
    return Step(Kind.CENTER_CROP, bool(channels_first), *_sides(size), resize=shorter)


def random_crop(height: int, width: int, *, padding: int = 0, channels_first: bool = False) -> Step:
    """Return a transform that pads an image with zeros and cuts out a random window.

    Images are (height, width, ...), or (..., height, width) with `channels_first`.
    """
    sizes = integer("height", height, 1), integer("width", width, 1), integer("padding", padding)
    return Step(Kind.CROP, bool(channels_first), *sizes)


def random_flip(probability: float = 0.5, *, channels_first: bool = False) -> Step:
    """Return a transform that mirrors an image left to right with `probability`."""
    if amount("probability", probability, zero=True) > 1:
        raise ArgumentError(f"probability must be at most 1, not {probability}.")
    return Step(Kind.FLIP, bool(channels_first), probability=float(probability))
