"""Fields that are transformed together."""

import numpy as np
import pytest
from PIL import Image

import hpcload
from hpcload import Loader, center_crop, decode_image, random_crop, random_flip, random_resized_crop
from tests.photos import encoded, opened, photo, store_of

BOTH = "image", "mask"
LABELS = np.random.default_rng(0).integers(0, 5, (4, 6), np.uint8).repeat(32, 0).repeat(32, 1) * 50
STEPS = [decode_image(), random_resized_crop(48), random_flip()]


def only(world, data, transform):
    (batch,) = Loader(world, data, batch_size=len(data), shuffle=False, transform=transform)
    return batch


def palette_file(labels):
    mask = Image.fromarray(labels)
    mask.putpalette(bytes(range(256))[::-1] * 3)
    return encoded(mask, "PNG")


@pytest.mark.parametrize("mask", [palette_file(LABELS), LABELS.astype(np.int32)], ids=type)
def test_a_mask_keeps_its_values_and_lines_up_with_its_image(alone, mask):
    image = encoded(Image.fromarray(LABELS), quality=100)
    batch = only(alone, store_of(alone, image=[image] * 16, mask=[mask] * 16), {BOTH: STEPS})
    masks = batch["mask"].reshape(16, 48, 48)
    assert set(np.unique(masks)) == set(np.unique(LABELS)) and len(np.unique(masks, axis=0)) == 16
    assert (abs(batch["image"][..., 0].astype(int) - masks) < 3).mean((1, 2)).min() > 0.75
    for name, rows in only(alone, [{"image": image, "mask": mask}] * 16, {BOTH: STEPS}).items():
        np.testing.assert_array_equal(rows, batch[name])


@pytest.mark.parametrize("side", [24, 64, 100, 333])
def test_a_mask_is_resized_as_by_pillows_nearest_neighbour(alone, side):
    labels = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    batch = only(alone, [(labels, labels)], {(0, 1): [center_crop(50, resize=56), random_flip(1)]})
    theirs = np.asarray(Image.fromarray(labels).resize((56, 56), Image.NEAREST))
    np.testing.assert_array_equal(batch[1][0], theirs[3:53, 3:53][:, ::-1])


def test_own_functions_get_the_same_numbers_and_separate_fields_do_not(alone):
    def shift(row, rng):
        return row + rng.random()

    x = np.arange(16 * 36.0).reshape(16, 6, 6)
    store, steps = hpcload.Store.from_arrays(alone, {"image": x, "mask": x}), [random_crop(3, 3)]
    together = only(alone, store, {BOTH: [*steps, shift]})
    np.testing.assert_array_equal(together["image"], together["mask"])
    apart = only(alone, store, dict.fromkeys(BOTH, steps))
    assert (apart["image"] != apart["mask"]).any()
    more = only(alone, store, {BOTH: steps, "image": shift})
    np.testing.assert_array_equal(np.floor(more["image"]), more["mask"])
    assert (more["image"] != more["mask"]).all()


def test_a_function_that_draws_for_each_value_leaves_later_steps_in_line(alone):
    def noise(row, rng):
        return row + rng.random(row.shape) / 2

    x = np.arange(16 * 36.0).reshape(16, 6, 6)
    store = hpcload.Store.from_arrays(alone, {"image": np.stack([x] * 3, -1), "mask": x})
    batch = only(alone, store, {BOTH: [noise, random_crop(3, 3), random_flip()]})
    np.testing.assert_array_equal(np.floor(batch["image"][..., 0]), np.floor(batch["mask"]))
    assert len(np.unique(np.floor(batch["mask"][:, 0, 0]) % 36)) > 4


@pytest.mark.parametrize("key", [("user", "rates", "film"), ("user", "follows", "user")])
def test_a_tuple_that_is_a_fields_name_is_no_group(alone, key):
    batch = only(alone, [{key: 1, "user": 1}], {key: lambda value, rng: value + 1})
    assert (batch[key].tolist(), batch["user"].tolist()) == ([2], [1])


def test_masks_of_one_or_16_bits(alone):
    def decoded(labels):
        files = [encoded(Image.fromarray(each), "PNG") for each in (labels > 0, labels)]
        return only(alone, [tuple(files)], {(0, 1): decode_image()})[1].ravel().tolist()

    assert decoded(np.array([[True, False]])) == [1, 0]
    assert decoded(np.uint16([[3, 255]])) == [3, 255]
    with pytest.raises(hpcload.DataError, match="0 to 255, and this one 3 to 256"):
        decoded(np.uint16([[3, 256]]))


def test_a_mask_of_another_size_is_refused(alone):
    image, mask = encoded(photo(0, (192, 128))), palette_file(LABELS)
    masks = [mask, encoded(opened(mask).resize((96, 64)), "PNG")]
    samples = [{"image": image, "mask": each} for each in masks]
    for data in store_of(alone, image=[image] * 2, mask=masks), samples:
        with pytest.raises(hpcload.DataError, match=r"sample 1 .*128, 192.*'mask' has .*64, 96"):
            only(alone, data, {BOTH: STEPS})


@pytest.mark.parametrize("key", [(), ("image", "image"), ("image", "none")])
def test_bad_groups(alone, key):
    with pytest.raises(hpcload.ArgumentError, match="transform"):
        Loader(alone, store_of(alone, image=[LABELS]), batch_size=1, transform={key: STEPS})
