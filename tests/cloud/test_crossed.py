"""The cases of tests/test_crossed.py, read from a bucket, with and without a `cache_dir`."""

import os

import numpy as np
import pytest

import hpcload
from hpcload.store.formats.field import changed
from tests.crossed import jobs
from tests.models import SAMPLES, InNumpy, rows_of_samples

SEEDS = range(*map(int, os.environ.get("CROSSED", "0:9").split(":")))
AT_ONCE = 9  # seeds a test

pytestmark = [pytest.mark.mpi, jobs.EXPECTED_WARNINGS]


def move(source, folder, root, cache_dir):
    """Point a source's fields at the copies of its files, under the URL `root`."""
    for name, field in source.fields.items():
        urls = [str(path).replace(f"{folder}/", root) for path in field.paths]
        source.fields[name] = changed(field, paths=urls)
    source.cache_dir = cache_dir


@pytest.mark.parametrize("first", SEEDS[::AT_ONCE])
def test_crossed(world, alone, folder, s3, first):
    seeds = range(first, min(first + AT_ONCE, SEEDS.stop))
    (files := folder / "files").mkdir(exist_ok=True)
    drawn = jobs.drawn(seeds, world, alone, files)
    remote = [case for case in drawn if any(source.has_files for source in case.sources)]
    assert remote
    root = s3.upload(files)
    with jobs.worlds_within(world) as worlds:
        for k, case in enumerate(remote):
            for source in case.sources:
                if source.has_files:
                    move(source, files, root, folder / "cache" if k % 2 else None)
            jobs.resume(case, world, worlds)
    assert any(request.method == "GET" for request in s3.requests())


def test_reproducible_mode_gives_the_bits_of_local_rows_after_a_resume(world, alone, folder, s3):
    if world.rank == 0:
        for name, rows in rows_of_samples().items():
            np.save(folder / f"{name}.npy", rows)
    urls = {name: s3.upload(folder / f"{name}.npy") for name in "xy"}

    def trained(world, run, steps, store=None):
        model = InNumpy(world, True, store=store)
        with hpcload.Run(world, folder / run, state=model.state, progress=False) as run:
            for batch in model.loader.steps(steps):
                model.step(batch, run.log)
                run.step()
        return model.weights()

    def remote(world):
        return hpcload.Store.open(world, urls, placement="mapped", cache_dir=folder / "cache")

    with remote(world) as store:
        assert len(store) == SAMPLES
        trained(world, "cut", 3, store)
    world.barrier()
    if world.rank == 0:
        with remote(alone) as store:
            assert trained(alone, "cut", 8, store) == trained(alone, "whole", 8)
