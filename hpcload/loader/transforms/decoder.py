"""Decode image files with Pillow: all but ordinary JPEGs, which the kernel decodes itself."""

import functools
import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.kernels.images import bind_libjpeg
from hpcload.loader.transforms import depths

WIDE = "I;16"  # Pillow's name for 16-bit grey
CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, WIDE: 1}
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"  # none of which starts a program


@functools.cache
def pillow() -> Any:
    """Import Pillow's `Image` module, and bind the kernel to the libjpeg that Pillow has loaded."""
    module = require("PIL.Image", "images")
    bind_libjpeg(os.fsencode(module.core.__file__))
    return module


class Decoder:
    """Decodes a file to (height, width, channels) in `mode`, or with None to a mask's labels.

    The loader's threads call it, through the kernel and with the GIL. Thread-safe.
    """

    most_pixels = 80_000_000

    def __init__(self, mode: str | None) -> None:
        self._pillow = pillow()
        self._mode = mode
        self.channels = 0  # for a mask, which the kernel never decodes itself
        if mode:
            self.channels = CHANNELS[mode]

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._mode,)

    def damaged(self, cause: object) -> DataError:
        """Return the error for a file whose header is an image's but whose data is bad."""
        return DataError(f"the image is truncated or damaged ({cause}).")

    def _too_large(self, found: object) -> DataError:
        return DataError(
            f"an image may have {self.most_pixels:,} pixels, and its header says more ({found}). "
            "Cut it into tiles."
        )

    def __call__(self, data: bytes) -> NDArray[Any]:
        try:
            depths.check_tiff(data)
            image = self._pillow.open(io.BytesIO(data), formats=_FORMATS)
            fits = image.width * image.height <= self.most_pixels
            largest = depths.largest_value(image)
            if fits:
                depths.check_pages(image)
                image.load()
        except DataError:
            raise
        except self._pillow.UnidentifiedImageError:
            raise DataError(
                f"its {len(data):,} bytes, which begin {data[:12]!r}, have no whole header of any "
                f"of {', '.join(_FORMATS)}."
            ) from None
        except (
            self._pillow.DecompressionBombError,
            self._pillow.DecompressionBombWarning,
        ) as error:
            raise self._too_large(error) from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise self.damaged(error) from error
        if not fits:
            raise self._too_large(f"{image.width:,} x {image.height:,}")
        if largest > 255 and len(image.getbands()) > 1:
            raise DataError(
                "it has 16 bits in each of several channels, of which Pillow reads only 8. "
                + depths.OWN_DECODER
            )
        pixels: NDArray[Any]
        if self._mode is None:
            pixels = _labels(image, largest)
        elif image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise DataError(f"its pixels are {depths.type_name(image)}. {depths.OWN_DECODER}")
        elif self._mode == WIDE:
            pixels = _wide_grey(image, largest)
        else:
            pixels = self._colours(image, largest)
        return np.ascontiguousarray(np.atleast_3d(pixels))

    def _colours(self, image: Any, largest: int) -> NDArray[np.uint8]:
        if largest > 255:
            raise DataError(
                f"it has 16 bits a pixel, and {self._mode!r} holds 8. decode_image({WIDE!r}) gives "
                "its values as uint16."
            )
        if self._mode != "RGBA":
            image.info.pop("transparency", None)  # of which Pillow would warn
        if image.mode != self._mode:
            image = image.convert(self._mode)
        return np.asarray(image)


def _wide_grey(image: Any, largest: int) -> NDArray[np.uint16]:
    if image.mode not in ("L", "I") and not image.mode.startswith(WIDE):
        raise DataError(f"{WIDE!r} is for grey images, and this one is {image.mode!r}.")
    return depths.stored_values(image, largest).astype(np.uint16)


def _labels(image: Any, largest: int) -> NDArray[np.uint8]:
    values = depths.stored_values(image, largest)
    if image.mode == "1":  # whose True is the byte 255
        return (values.view(np.uint8) > 0).view(np.uint8)
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.uint8, copy=False)
    if labels is not values and (labels != values).any():
        raise DataError(
            f"a mask file holds whole numbers from 0 to 255, and this one {values.min()} to "
            f"{values.max()}. Keep such masks as arrays, which may have any dtype."
        )
    return labels
