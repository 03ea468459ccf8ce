"""Images of more than 8 bits or 4 bands keep their values, or are refused with the cause."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from hpcload import DataError, Loader, decode_image, random_crop, random_flip, random_resized_crop
from tests.photos import encoded, store_of

TWELVE_BITS = np.arange(4096, dtype=np.uint16).reshape(64, 64)
WIDE_FILES = [encoded(Image.fromarray(TWELVE_BITS), kind) for kind in ("PNG", "TIFF", "PPM")]
WIDE_FILES.append(b"P5 64 64 4095\n" + TWELVE_BITS.astype(">u2").tobytes())


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.mark.parametrize("data", [*WIDE_FILES, tiff(TWELVE_BITS, byteorder=">")], ids=range(5))
def test_wide_grey_keeps_its_values_or_is_refused(data):
    np.testing.assert_array_equal(decode_image("I;16")(data), TWELVE_BITS[..., None], strict=True)
    for mode in "L", "RGB", "RGBA":
        with pytest.raises(DataError, match=r"16 bits a pixel.*I;16"):
            decode_image(mode)(data)


def test_wide_grey_is_cropped_with_its_mask(alone):
    mask = encoded(Image.fromarray((TWELVE_BITS % 251).astype(np.uint8)), "PNG")
    store = store_of(alone, image=WIDE_FILES, mask=[mask] * 4)
    steps = [decode_image("I;16", channels_first=True), random_crop(8, 6), random_flip()]
    batch = Loader(alone, store, batch_size=4, transform={("image", "mask"): steps}).peek()
    assert batch["image"].shape == (4, 1, 8, 6) and batch["image"].dtype == np.uint16
    assert (batch["image"] % 251 == batch["mask"]).all() and batch["image"].max() > 255
    steps = [decode_image("I;16"), random_resized_crop(8)]
    with pytest.raises(DataError, match="resizing takes uint8"):
        Loader(alone, store, batch_size=4, transform={"image": steps}).peek()


GREY = {"photometric": "minisblack", "planarconfig": "contig"}
REFUSED = {
    "pixels are int16": tiff(np.full((8, 8), -1000, "i2")),
    "pixels are int8": tiff(np.full((8, 8), -1, "i1")),
    "pixels are float32": tiff(np.ones((8, 8), "f4")),
    "pixels are float64": tiff(np.ones((8, 8), "f8")),
    "pixels are uint32": tiff(np.ones((8, 8), "u4")),
    "13 bands of uint16": tiff(np.ones((8, 8, 13), "u2"), **GREY),
    "2 bands of uint8": tiff(np.ones((8, 8, 2), "u1"), bigtiff=True, **GREY),
    "4 bands": tiff(np.ones((8, 8, 4), "u1"), photometric="rgb", extrasamples=["unspecified"]),
    "5 pages": tiff(np.ones((5, 8, 8), "u1")),
    "several channels": tiff(np.ones((8, 8, 3), "u2"), photometric="rgb"),
    "each of several": b"P6 1 1 4095\n" + bytes(6),
}


@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.parametrize("mode", ["RGB", "I;16"])
def test_what_no_mode_holds_is_refused_with_its_cause(cause, mode):
    with pytest.raises(DataError, match=cause):
        decode_image(mode)(REFUSED[cause])


def test_narrow_files_in_the_wide_mode():
    grey = Image.fromarray(np.uint8([[0, 7, 255]]))
    assert decode_image("I;16")(encoded(grey, "PNG")).ravel().tolist() == [0, 7, 255]
    with pytest.raises(DataError, match="for grey images"):
        decode_image("I;16")(encoded(grey.convert("RGB")))


def test_a_tiff_with_alpha_or_a_preview_is_read():
    pixels = np.arange(256, dtype=np.uint8).reshape(8, 8, 4)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(pixels, photometric="rgb", extrasamples=["unassalpha"])
        writer.write(pixels[::2, ::2, :3], photometric="rgb", subfiletype=1)
    np.testing.assert_array_equal(decode_image("RGBA")(file.getvalue()), pixels)
