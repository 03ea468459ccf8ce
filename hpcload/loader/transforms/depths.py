"""Find an image file's bit depth, bands and pages, some of which Pillow would silently drop."""

import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError

OWN_DECODER = "Decode such files in a transform of your own, as with tifffile, or keep arrays."

# TIFF's tags, and the values of some of them.
_BITS = 258
_PHOTOMETRIC = 262
_BANDS = 277
_EXTRA_BANDS = 338
_SAMPLE_FORMAT = 339
_KINDS = {1: "uint", 2: "int", 3: "float"}
_COLOUR_BANDS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_ALPHA = ((1,), (2,))


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _type_of(tags: Any) -> str:
    kind = _KINDS.get(_first(tags.get(_SAMPLE_FORMAT, 1)), "void")
    bits = _first(tags.get(_BITS, 1))
    return f"{kind}{bits}"


def type_name(image: Any) -> str:
    """Return the type of the values in the file, which Pillow may have widened."""
    if image.format == "TIFF":
        return _type_of(image.tag_v2)
    return str(np.asarray(image).dtype)


def _tiff_tags(data: bytes) -> Any:
    """Return the first page's tags, or none if they cannot be read."""
    from PIL import TiffImagePlugin

    if not data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return {}
    is_big_tiff = 43 in data[2:4]
    header_bytes = 16 if is_big_tiff else 8
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[:header_bytes])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        wanted = (_BITS, _PHOTOMETRIC, _BANDS, _EXTRA_BANDS, _SAMPLE_FORMAT)
        return {tag: tags[tag] for tag in wanted if tag in tags}
    except (struct.error, OverflowError):
        return {}


def check_tiff(data: bytes) -> None:
    """Refuse a TIFF whose bands or values Pillow would drop, misread or call damaged."""
    tags = _tiff_tags(data)
    if not tags:
        return
    bands = tags.get(_BANDS, 1)
    colours = _COLOUR_BANDS.get(tags.get(_PHOTOMETRIC, 1), bands)
    extra = tags.get(_EXTRA_BANDS)
    has_alpha = extra in _ALPHA or (extra is None and colours == 3)  # as old writers left RGBA
    kind = _type_of(tags)
    if isinstance(bands, int) and bands > colours + has_alpha:
        raise DataError(
            f"it is a TIFF of {bands} bands of {kind}, and an image is grey or colour, with "
            f"alpha at most. {OWN_DECODER}"
        )
    is_read = kind.startswith("uint") or (bands == 1 and kind in ("int16", "int32", "float32"))
    if not is_read or kind == "uint64":
        raise DataError(f"its pixels are {kind}. {OWN_DECODER}")


def check_pages(image: Any) -> None:
    """Refuse a TIFF whose pages are bands or slices. A smaller second page is a preview."""
    if image.format != "TIFF" or not image.is_animated:
        return
    size = image.size
    image.seek(1)
    if image.size == size:
        raise DataError(f"it is a TIFF of {image.n_frames:,} pages of one size. {OWN_DECODER}")
    image.seek(0)


def largest_value(image: Any) -> int:
    """Return the largest value that the file can hold, or 255 if less. Call it before `load`."""
    if image.format == "TIFF":
        return max(1 << int(_first(image.tag_v2.get(_BITS, 1))), 256) - 1
    if image.format not in ("PNG", "PPM") or not image.tile:
        return 255
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and image.mode != "1":
        return max(int(arguments[-1]), 255)
    if ";16" in _first(arguments):
        return 65535
    return 255


def stored_values(image: Any, largest: int) -> NDArray[Any]:
    """Return the file's own values. Pillow stretches those of a wide PGM to 65,535."""
    values = np.asarray(image)
    if image.format == "PPM" and largest > 255:
        return np.asarray(np.rint(values * (largest / 65535)), np.uint16)
    return values
