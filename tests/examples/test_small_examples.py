"""The examples, briefly. `make bench` runs them whole on Fashion-MNIST."""

import gzip
import re
import struct

import numpy as np
import pytest

import hpcload
from tests.cluster.launch import ROOT

DIGITS = ["--data", "digits"]


@pytest.mark.parametrize(
    ("name", "ranks", "arguments", "least"),
    [
        ("numpy", 2, DIGITS, 0.95),
        ("torch", 2, [*DIGITS, "--epochs", 8], 0.95),
        ("ragged", 2, [], 0.9),
        ("async", 3, [*DIGITS, "--target", 0.9], 0.9),
        ("federated", 3, [*DIGITS, "--rounds", 30], 0.8),
    ],
)
def test_it_learns(start, name, ranks, arguments, least):
    result = start(ROOT / f"examples/train_{name}.py", ranks, arguments=arguments).wait(180).ok()
    assert float(re.findall(r"test accuracy ([\d.]+)", result.out)[-1]) >= least


def test_reproducible_on_a_folder_of_idx_files(start, tmp_path):
    rng = np.random.default_rng(0)
    for part in "train", "t10k":
        for kind, shape in ("images-idx3", (301, 28, 28)), ("labels-idx1", (301,)):
            head = struct.pack(f">2xBB{len(shape)}I", 8, len(shape), *shape)
            data = head + rng.integers(0, 10, shape, np.uint8).tobytes()
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
    script, flags = ROOT / "examples/train_numpy.py", ["--data", ".", "--reproducible", "--run"]
    one, three = (start(script, n, arguments=[*flags, f"run{n}"]).wait().ok().out for n in (1, 3))
    assert one == three and "on 301 images" in one


def test_jax_killed_on_two_ranks_ends_on_three_with_the_same_bits(start, tmp_path):
    script = ROOT / "examples/train_jax.py"
    flags = [*DIGITS, "--reproducible", "--epochs", 12, "--save-every", 5, "--run"]
    quick = {  # compiling outweighs the training
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    job = start(script, 2, arguments=[*flags, "cut"], env=quick)
    job.until(lambda: any(tmp_path.glob("cut/checkpoints/*[0-9]")), 120)
    job.kill()
    assert hpcload.load_checkpoint(tmp_path / "cut")["loader"]["epoch"] < 12
    for ranks, name in (3, "cut"), (1, "whole"):
        out = start(script, ranks, arguments=[*flags, name], env=quick).wait(180).ok().out
        assert float(re.findall(r"test accuracy ([\d.]+)", out)[-1]) >= 0.95
    cut, whole = (hpcload.load_checkpoint(tmp_path / name)["params"] for name in ("cut", "whole"))
    np.testing.assert_equal(*([np.array(layer["w"]) for layer in each] for each in (cut, whole)))
