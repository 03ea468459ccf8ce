import subprocess
import sys

import numpy as np
import pytest

import hpcload

pytestmark = pytest.mark.slow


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


def test_steps_take_tensors_and_images_and_only_numba_refuses_float16(alone):
    import numba
    import torch
    from PIL import Image

    image = np.arange(6, dtype=np.uint8).reshape(2, 3)
    flip, same = hpcload.random_flip(1), numba.njit(lambda row, rng: row)
    data = [{"x": torch.tensor(image)}, {"x": Image.fromarray(image)}]
    store = hpcload.Store.from_arrays(alone, {"x": image[None].astype(np.float16)})
    for given, steps in (data, flip), (data, [same, flip]), (store, flip):
        options = {"batch_size": 2, "transform": {"x": steps}, "normalize": {"x": (0, 1)}}
        (batch,) = hpcload.Loader(alone, given, **options)
        assert (batch["x"] == image[:, ::-1]).all()
    with pytest.raises(hpcload.DataError, match="Numba has no float16"):
        list(hpcload.Loader(alone, store, batch_size=2, transform={"x": same}))


def test_steps_give_the_same_inside_before_and_after_a_kernel(alone):
    import numba

    crop, flip = hpcload.random_crop(4, 6, padding=3), hpcload.random_flip()
    inside = numba.njit(lambda image, rng: flip(crop(image, rng), rng))
    x = np.arange(50 * 90, dtype=np.float32).reshape(50, 5, 6, 3)
    store = hpcload.Store.from_arrays(alone, {"x": x})
    first, *others = (
        hpcload.Loader(
            alone, store, batch_size=50, transform={"x": steps}, normalize={"x": (1, 2)}
        ).peek()["x"]
        for steps in ([crop, flip], inside, [crop, flip.kernel], [crop.kernel, flip])
    )
    assert all((first == other).all() for other in others)


@pytest.mark.parametrize("first", [False, True])
def test_a_kernel_crops_and_flips_pixels_of_any_size(first):
    import numba

    crop = hpcload.random_crop(5, 37, padding=2, channels_first=first)
    flip = hpcload.random_flip(1, channels_first=first)
    inside = numba.njit(lambda image, rng: flip(crop(image, rng), rng))
    for depth in range(35):
        image = np.random.default_rng(depth).integers(0, 256, (6, 40, depth), np.uint8)
        top, left = (np.random.default_rng(depth).random(2) * (6, 8)).astype(int)
        padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
        expected = padded[top : top + 5, left : left + 37][:, ::-1]
        if first:
            image = image.transpose(2, 0, 1).copy()
            expected = expected.transpose(2, 0, 1)
        np.testing.assert_array_equal(inside(image, np.random.default_rng(depth)), expected)
    with pytest.raises(ValueError, match="larger than the padded image"):
        inside(np.zeros((9, 9, 9), np.uint8), np.random.default_rng(0))


def test_a_kernel_that_calls_a_step_runs_from_numbas_cache(tmp_path):
    program = tmp_path / "cached.py"
    program.write_text(
        "import numba, numpy as np, hpcload\n"
        "flip = hpcload.random_flip(1)\n"
        "@numba.njit(cache=True)\n"
        "def kernel(image, rng):\n"
        "    return flip(image, rng)\n"
        "result = kernel(np.array([[1, 2]]), np.random.default_rng(0))\n"
        "print(result, len(kernel.stats.cache_hits))\n"
    )
    for hits in 0, 1:
        output = subprocess.check_output([sys.executable, program], text=True, timeout=120)
        assert output == f"[[2 1]] {hits}\n"


def test_built_in_steps_compile_nothing_and_keep_their_numbers(start):
    program = """
        world = hpcload.init()
        store = hpcload.Store.from_arrays(world, {"x": np.arange(8 * 16).reshape(8, 4, 4)})
        steps = [hpcload.random_crop(2, 2, padding=1), hpcload.random_flip()]
        (batch,) = hpcload.Loader(world, store, batch_size=8, seed=5, transform={"x": steps})
        assert "numba" not in sys.modules
        print(batch["x"][:, 1, 0].tolist())
    """
    assert start(program, 1).wait().ok().out.strip() == "[0, 60, 8, 0, 77, 113, 46, 0]"
