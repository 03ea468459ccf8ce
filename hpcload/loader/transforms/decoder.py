"""Image files to pixels, by Pillow. The kernel reads ordinary JPEGs with Pillow's libjpeg-turbo."""

import functools
import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.kernels.images import bind_libjpeg

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"  # none of which starts a program


@functools.cache
def pillow() -> Any:
    """Return Pillow's `Image` module, and lend its libjpeg to the kernel."""
    module = require("PIL.Image", "images")
    bind_libjpeg(os.fsencode(module.core.__file__))
    return module


class Decoder:
    """Gives (height, width, channels) of uint8 in `mode`, or with None a mask's own values."""

    most_pixels = 80_000_000

    def __init__(self, mode: str | None) -> None:
        self._pillow, self._mode = pillow(), mode
        self.channels = CHANNELS[mode] if mode else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._mode,)

    def damaged(self, cause: object) -> DataError:
        """Return the error for a file that begins as an image."""
        return DataError(f"the image is truncated or damaged ({cause}). Replace or remove it.")

    def _too_large(self, found: object) -> DataError:
        return DataError(
            f"an image may have {self.most_pixels:,} pixels, and its header says more ({found}). "
            "Cut it into tiles, or remove it."
        )

    def __call__(self, data: bytes) -> NDArray[np.uint8]:
        try:
            image = self._pillow.open(io.BytesIO(data), formats=_FORMATS)
            if fits := image.width * image.height <= self.most_pixels:
                image.load()
        except self._pillow.UnidentifiedImageError:
            raise DataError(
                f"its {len(data):,} bytes, which begin {data[:12]!r}, have no whole header of any "
                f"of {', '.join(_FORMATS)}. Replace or remove it."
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
        pixels = self._colours(image) if self._mode else _labels(image)
        return np.ascontiguousarray(np.atleast_3d(pixels))

    def _colours(self, image: Any) -> NDArray[np.uint8]:
        # Pillow would clip wide grey values at 255. It takes the high byte of wide colours itself.
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
            image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(
                f"images have 8 or 16 bits a channel, and this one {np.asarray(image).dtype}. "
                "Keep such data as arrays."
            )
        if self._mode != "RGBA":
            image.info.pop("transparency", None)  # of which Pillow would warn
        return np.asarray(image if image.mode == self._mode else image.convert(self._mode))


def _labels(image: Any) -> NDArray[np.uint8]:
    values = np.asarray(image)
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
