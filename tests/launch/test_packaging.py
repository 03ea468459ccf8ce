"""What an sdist, a git URL and a wheel have carried runs outside the checkout."""

import json
import re
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.cluster.launch import ROOT
from tests.crossed import files
from tests.launch.trained import TRAIN, weights

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FORMATS = {
    "a.h5": (files.hdf5, "hdf5"),
    "a.nc": (files.netcdf, "hdf5"),
    "a.zarr": (files.zarr, "zarr"),
    "a.parquet": (files.parquet, "parquet"),
    "a.arrow": (files.arrow, "parquet"),
    "a.jsonl": (files.jsonl, "parquet"),
    "a.csv": (files.delimited, "parquet"),
}
FEATURES = {f"hpcload.Store.open(world, {k!r})": extra for k, (_, extra) in FORMATS.items()} | {
    "hpcload.Store.open(world, 'a.npy', compression='lz4')": "compression",
    "hpcload.Store.open(world, 'a.npy', compression='zstd')": "compression",
    "hpcload.Store.open(world, 's3://bucket/a.npy')": "cloud",  # refused before any request
    "hpcload.decode_image()": "images",
    "hpcload.Loader(world, [1], batch_size=1, device='cpu')": "torch",
    "import hpcload.torch": "torch",
    "with hpcload.Run(world, 'logged', state={}, tensorboard=True): pass": "tensorboard",
}
TRY = """
import sys, hpcload
world = hpcload.init()
for line in sys.argv[1:]:
    try:
        exec(line)
    except hpcload.HpcloadError as error:
        print(error)
"""


def required(requirements):
    for each in map(Requirement, requirements or ()):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            yield (found := metadata.distribution(each.name))
            yield from required(found.requires)


@pytest.fixture
def bare(site, tmp_path):
    """Runs Python in an environment that has the installation and what that requires, no more."""
    venv.create(home := tmp_path / "bare", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    every = required(PROJECT["dependencies"])
    for path in {each.locate_file(file.parts[0]) for each in every for file in each.files}:
        if path.name not in ("..", "__pycache__"):
            (packages / path.name).symlink_to(path)

    def run(*line, mpi=Path(sys.prefix, "lib/libmpi.so.12")):
        env = {"PYTHONPATH": str(site), "MPI4PY_LIBMPI": str(mpi)}
        line = home / "bin/python", *line
        return subprocess.run(
            line, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
        )

    return run


def test_with_no_extras_it_trains_and_a_missing_one_names_itself(bare, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 100)))
    for name, (write, _) in FORMATS.items():
        write(tmp_path / name, np.arange(4), 2)
    done = bare("-c", TRY, *FEATURES)
    assert re.findall(r"'(\w+)' extra", done.stdout) == [*FEATURES.values()], done.stderr
    assert weights(bare(TRAIN, "run").stdout)
    assert "'report' extra" in bare("-m", "hpcload", "report", "run").stderr


def test_with_no_mpi_it_names_the_extra(bare, tmp_path):
    for line in ["-c", TRY], ["-m", "hpcload", "doctor"]:
        assert "'mpich' extra" in bare(*line, mpi=tmp_path / "absent.so").stderr


def test_each_extra_brings_what_asks_for_it_and_all_brings_them():
    source = "".join(path.read_text() for path in (ROOT / "hpcload").rglob("*.py"))
    asked = set(re.findall(r'require\("(\w+)[\w.]*", "(\w+)"\)', source))
    for module, extra in asked:
        brought = {Requirement(each).name.lower() for each in EXTRAS[extra]}
        assert {"PIL": "pillow", "botocore": "boto3"}.get(module, module).lower() in brought
    assert {extra for _, extra in asked} == {*FEATURES.values(), "report", "lightning"}
    others = {"all", "mpich", "openmpi", "test", "lint"}
    assert Requirement(*EXTRAS["all"]).extras == EXTRAS.keys() - others


def test_the_installation_is_whole(start, site):
    env = {"PYTHONPATH": str(site)}
    assert start("print(hpcload.__file__)", 1, env=env).wait().ok().out.startswith(str(site))
    doctor = start(site / "bin/hpcload", arguments=["doctor", "--json"], env=env).wait().ok()
    assert json.loads(doctor.out)["ranks"] == 2
    assert (site / "hpcload/kernels/bins.pyi").exists()


def test_it_gives_the_same_bits_without_avx(start, site):
    env = {"PYTHONPATH": str(site)}
    for flags in [], ["--reproducible"]:
        plain = start(TRAIN, arguments=[f"plain{len(flags)}", *flags], env=env).wait().ok()
        usual = start(TRAIN, arguments=[f"usual{len(flags)}", *flags]).wait().ok()
        assert weights(plain.out) == weights(usual.out)
