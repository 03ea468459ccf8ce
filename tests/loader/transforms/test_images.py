"""Decoding and resizing, against Pillow."""

import math
import random
import struct

import numpy as np
import pytest
from PIL import Image

import hpcload
from hpcload import Loader, center_crop, decode_image, random_crop, random_flip, random_resized_crop
from tests.photos import encoded, opened, photo, store_of

RNG = np.random.default_rng(0)
EXIF = Image.Exif()
EXIF[0x0112] = 6  # turn by a quarter
PALETTE = photo().convert("P")
FILES = {
    "4:2:0": encoded(photo(), quality=90),
    "4:2:2": encoded(photo(1), subsampling=1),
    "4:4:4": encoded(photo(1, (77, 131)), subsampling=0),
    "progressive": encoded(photo(), progressive=True),
    "restarts": encoded(photo(), restart_marker_blocks=3),
    "grey": encoded(photo().convert("L")),
    "cmyk": encoded(photo().convert("CMYK")),
    "rgb": encoded(photo(), keep_rgb=True),
    "turned": encoded(photo(), exif=EXIF),
    "lossless": bytes.fromhex(  # 4 x 4 and grey, which Pillow reads but cannot write
        "ffd8 ffc3000b080004000401011100 ffc4001500 0101" + "00" * 14 + "0001"
        "ffda0008010100010000 a0a0a0 ffd9"
    ),
    "with a trailer": encoded(photo()) + bytes(100),
    "one pixel wide": encoded(photo(0, (1, 90))),
    "one pixel": encoded(photo(0, (1, 1))),
    "png": encoded(photo(), "PNG"),
    "alpha": encoded(Image.merge("RGBA", [*photo().split(), photo(1).convert("L")]), "PNG"),
    "grey with alpha": encoded(photo().convert("LA"), "PNG"),
    "palette": encoded(PALETTE, "PNG", transparency=bytes(range(256))),
    "one bit": encoded(photo().convert("1"), "PNG"),
    "webp": encoded(photo(), "WEBP"),
    "gif": encoded(PALETTE, "GIF"),
    "bmp": encoded(photo(), "BMP"),
}
each_file = pytest.mark.parametrize("data", FILES.values(), ids=FILES)
pytestmark = pytest.mark.filterwarnings("error")


def reference(data, mode="RGB"):
    return opened(data).convert("RGBA").convert(mode)


def batch_of(world, store, steps, **options):
    (batch,) = Loader(
        world, store, batch_size=len(store), shuffle=False, transform={"x": steps}, **options
    )
    return batch["x"]


def distance(ours, theirs):
    assert ours.shape == np.shape(theirs) and ours.dtype == np.uint8
    return np.abs(ours.astype(int) - np.asarray(theirs)).mean()


@each_file
def test_files_decode_as_in_pillow(data):
    for mode in "RGB", "RGBA", "L":
        assert distance(decode_image(mode)(data, RNG), np.atleast_3d(reference(data, mode))) == 0
    first = decode_image(channels_first=True)(data, RNG)
    assert distance(first.transpose(1, 2, 0), reference(data)) == 0


@each_file
@pytest.mark.parametrize(
    "steps",
    [
        [random_resized_crop((24, 40), scale=(0.001, 1)), random_flip()],
        [random_crop(1, 1)],
        [random_flip(), random_crop(30, 20, padding=40), random_flip(), center_crop(25)],
        [
            random_flip(),
            center_crop(50, resize=40),
            random_resized_crop(9),
            random_resized_crop(20),
        ],
    ],
)
def test_a_plan_gives_what_its_steps_give_one_by_one(alone, data, steps):
    steps, store = [decode_image(), *steps], store_of(alone, x=[data] * 20)
    apart = [lambda value, rng, step=step: step(value, rng) for step in steps]
    expected = batch_of(alone, store, apart, workers=0)
    np.testing.assert_array_equal(batch_of(alone, store, steps, workers=2), expected)


@pytest.mark.parametrize("size", [(500, 375), (375, 501), (90, 60), (1500, 1000), (1, 9)])
def test_center_crop_has_the_pixels_of_the_usual_pipeline(size):
    image = photo(0, size)
    width, height = (256 * side // min(size) for side in size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    theirs = image.resize((width, height), Image.BILINEAR).crop((left, top, left + 224, top + 224))
    assert distance(center_crop(224, resize=256)(np.asarray(image), RNG), theirs) < 0.3


def test_ordinary_jpegs_need_no_python(monkeypatch):
    monkeypatch.setattr(Image, "open", None)
    for name in "4:2:0", "progressive", "grey":
        assert decode_image()(FILES[name], RNG).shape == (150, 200, 3)


def test_center_crop_pads_a_small_image():
    assert center_crop((1, 5))(np.float32([[1, 2]]), RNG).tolist() == [[0, 1, 2, 0, 0]]


def window(width, height, uniform):
    """As torchvision's RandomResizedCrop.get_params."""
    for _ in range(10):
        area = width * height * (0.08 + uniform() * 0.92)
        ratio = math.exp(math.log(3 / 4) + uniform() * math.log(16 / 9))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            top, left = int(uniform() * (height - h + 1)), int(uniform() * (width - w + 1))
            return left, top, left + w, top + h
    w, h = min(round(height * 4 / 3), width), min(round(width * 4 / 3), height)
    return (width - w) // 2, (height - h) // 2, (width - w) // 2 + w, (height - h) // 2 + h


@pytest.mark.parametrize("size", [(500, 375), (400, 30), (30, 400)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_random_resized_crop_has_the_windows_and_pixels_of_the_usual_pipeline(size, mode):
    image = photo(0, size).convert(mode)
    for seed in range(20):
        box = window(*size, np.random.default_rng(seed).random)
        ours = random_resized_crop(224)(image, np.random.default_rng(seed))
        assert distance(ours, image.crop(box).resize((224, 224), Image.BILINEAR)) < 0.3


def test_channels_first_and_normalising_follow_in_the_same_pass(alone):
    store, mean = store_of(alone, x=FILES.values()), np.float32([120, 110, 100])
    last = batch_of(alone, store, [decode_image(), random_resized_crop(32), random_flip()])
    assert type(last) is np.ndarray and last.shape == (len(FILES), 32, 32, 3)
    steps = [decode_image(), random_resized_crop(32, channels_first=True), random_flip()]
    first = batch_of(alone, store, steps, normalize={"x": (mean[:, None, None], 2)})
    np.testing.assert_array_equal(first, ((last - mean) / 2).transpose(0, 3, 1, 2))


def test_steps_that_disagree_on_the_layout_are_refused(alone):
    def same(image, rng):
        return image

    store, first = store_of(alone, x=[FILES["4:2:0"]]), {"channels_first": True}
    begin = [decode_image("L", **first), center_crop(20)]
    for transform in (
        {"x": [*begin, same, random_flip()]},
        {("x",): begin, "x": random_flip()},
        {"x": [center_crop(20, **first), random_flip()]},
        {"x": [center_crop(20), random_flip(**first)]},
    ):
        with pytest.raises(hpcload.ArgumentError, match="wrong axes"):
            Loader(alone, store, batch_size=1, transform=transform)
    flipped = batch_of(alone, store, [*begin, same, random_flip(1, **first)])
    grey = center_crop(20)(reference(FILES["4:2:0"], "L"), RNG)
    np.testing.assert_array_equal(flipped[0, 0], grey[:, ::-1])


@pytest.mark.parametrize("first", [False, True])
def test_a_crop_refuses_an_image_in_the_other_layout(first):
    image = decode_image(channels_first=first)(FILES["png"])
    for make in center_crop, random_resized_crop:
        with pytest.raises(hpcload.DataError, match=f"Give it channels_first={first}"):
            make(8, channels_first=not first)(image, RNG)


def test_steps_outside_a_loader():
    data, crop = FILES["png"], center_crop(9, resize=12)
    assert (crop(decode_image()(data)) == crop(reference(data), RNG)).all()
    with pytest.raises(hpcload.ArgumentTypeError, match=r"random_flip.*Generator, not None"):
        random_flip()(reference(data))
    for step in (
        crop,
        decode_image("L", channels_first=True),
        random_crop(2, 3, padding=1),
        random_flip(0.25),
        random_resized_crop((2, 3), scale=(0.5, 0.7), ratio=(0.3, 2)),
    ):
        assert eval(repr(step)) == step


def test_slips_are_told_with_their_fix(alone):
    store = store_of(alone, x=[FILES["png"]])
    steps = [decode_image(channels_first=True), center_crop(4)]
    with pytest.raises(hpcload.DataError, match=r"fields \['x'.*Name the field"):
        Loader(alone, store, batch_size=1, transform=steps).peek()
    with pytest.raises(hpcload.DataError, match=r"transform=\{0: steps\}"):
        Loader(alone, [(photo(), 1)], batch_size=1, transform=center_crop(4)).peek()
    with pytest.raises(hpcload.ArgumentError, match=r"reshape it to \(3, 1, 1\)"):
        batch_of(alone, store, steps, normalize={"x": ([1, 2, 3], 1)})


def test_arrays_resize_alike_in_either_layout():
    image = RNG.integers(0, 256, (40, 50, 7), np.uint8)
    last = center_crop(16, resize=18)(image, RNG)
    first = center_crop(16, resize=18, channels_first=True)(image.transpose(2, 0, 1), RNG)
    np.testing.assert_array_equal(first.transpose(1, 2, 0), last)


@pytest.mark.parametrize("name", ["4:2:0", "progressive", "cmyk", "png", "webp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.97])
def test_a_truncated_file_is_refused_even_below_the_crop(alone, name, share):
    data = FILES[name]
    store = store_of(alone, x=[data, data, data[: int(len(data) * share)], data])
    with pytest.raises(hpcload.DataError, match=r"sample 2 .*(truncated|no whole header)"):
        batch_of(alone, store, [decode_image(), center_crop(8)])


def test_a_jpeg_with_a_piece_missing_is_not_filled_in():
    data = FILES["4:2:0"]
    with pytest.raises(hpcload.DataError, match="premature end"):
        decode_image()(data[: len(data) // 2] + data[-2:], RNG)


@pytest.mark.parametrize("side", [9000, 10_000, 65_000])
def test_a_header_past_the_limit_is_refused(side):
    jpeg, bmp = bytearray(FILES["4:2:0"]), bytearray(FILES["bmp"])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<ii", bmp, 18, side, side)
    for data in jpeg, bmp:
        with pytest.raises(hpcload.DataError, match="may have 80,000,000 pixels"):
            decode_image()(data, RNG)


def test_changed_bytes_give_an_image_or_a_data_error(alone):
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        data = bytearray(FILES[chance.choice(["4:2:0", "4:2:2", "progressive", "restarts"])])
        data[chance.randrange(chance.choice([700, len(data)]))] = chance.randrange(256)
        try:
            steps = [decode_image(), random_resized_crop(8)]
            outcomes.add(batch_of(alone, [{"x": bytes(data)}], steps, workers=0).shape)
        except hpcload.DataError:
            outcomes.add("refused")
    assert outcomes == {(1, 8, 8, 3), "refused"}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: decode_image("BGR"), "mode must be one of"),
        (lambda: random_resized_crop(0), "size must be at least 1"),
        (lambda: random_resized_crop((1, 2, 3)), "size must be a pair"),
        (lambda: random_resized_crop(8, scale=(1, 0.5)), r"scale must be \(least, most\)"),
        (lambda: random_resized_crop(8, ratio=(0, 1)), "ratio must be finite and above 0"),
        (lambda: center_crop(8, resize=0), "resize must be at least 1"),
        (lambda: decode_image()("cat.jpg", RNG), "takes a file's bytes"),
        (lambda: center_crop(8)(FILES["png"], RNG), "begin with decode_image"),
        (lambda: random_resized_crop(8)(np.ones((9, 9)), RNG), "takes uint8, not float64"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(hpcload.HpcloadError, match=cause):
        make()


@pytest.mark.mpi
@pytest.mark.parametrize("pad", [False, True])
def test_images_are_the_same_on_any_ranks(world, alone, pad):
    files, steps = [*FILES.values()][:9], [decode_image(), random_resized_crop(8), random_flip()]
    expected = batch_of(alone, store_of(alone, x=files), steps)
    with store_of(world, "sharded", x=files) as store:
        loader = Loader(world, store, global_batch_size=4, transform={"x": steps}, pad=pad)
        for batch in loader:
            rows = batch["x"][batch["valid"]] if pad else batch["x"]
            np.testing.assert_array_equal(rows, expected[loader.indices])
            assert not pad or len(batch["x"]) == -(-4 // world.size)
