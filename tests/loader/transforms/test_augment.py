import numpy as np
import pytest

import hpcload


@pytest.mark.parametrize("first", [False, True])
def test_crop_and_flip_reach_every_window_and_no_other(alone, first):
    image = np.arange(1, 61, dtype=np.uint8).reshape(4, 5, 3)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    windows = [padded[y : y + 3, x : x + 4] for y in range(4) for x in range(4)]
    order = (2, 0, 1) if first else (0, 1, 2)
    expected = {w[:, ::s].transpose(order).tobytes() for w in windows for s in (1, -1)}
    store = hpcload.Store.from_arrays(alone, {"x": image.transpose(order)[None].repeat(600, 0)})
    chain = [
        hpcload.random_crop(3, 4, padding=1, channels_first=first),
        hpcload.random_flip(channels_first=first),
    ]
    options = {"batch_size": 600, "transform": {"x": chain}}
    (batch,) = hpcload.Loader(alone, store, workers=2, **options)
    assert {row.tobytes() for row in batch["x"]} == expected
    (scaled,) = hpcload.Loader(alone, store, workers=0, normalize={"x": (1, 2)}, **options)
    np.testing.assert_array_equal(scaled["x"], (batch["x"] - 1.0) / 2)


def test_a_kernel_that_fails_names_the_sample(alone):
    import numba

    @numba.njit
    def picky(row, rng):
        if row[0] == 5:
            raise ValueError("five")
        return row

    store = hpcload.Store.from_arrays(alone, {"x": np.arange(9)[:, None]})
    with pytest.raises(hpcload.DataError, match="sample 5 failed: ValueError: five"):
        list(hpcload.Loader(alone, store, batch_size=9, transform={"x": picky}))


def test_kernels_take_tensors_and_images_but_not_float16(alone):
    import torch
    from PIL import Image

    image = np.arange(6, dtype=np.uint8).reshape(2, 3)
    options = {"batch_size": 2, "transform": {"x": hpcload.random_flip(1)}}
    data = [{"x": torch.tensor(image)}, {"x": Image.fromarray(image)}]
    (batch,) = hpcload.Loader(alone, data, **options)
    assert (batch["x"] == image[:, ::-1]).all()
    store = hpcload.Store.from_arrays(alone, {"x": image[None].astype(np.float16)})
    with pytest.raises(hpcload.DataError, match="Numba has no float16"):
        list(hpcload.Loader(alone, store, **options))
