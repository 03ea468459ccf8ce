"""Cross format, placement, view, shuffle, loop and the ranks before and after a resume, by seeds.

`CROSSED=100:2000 make test ARGS=tests/test_crossed.py` takes other seeds, or more.
"""

import os

import pytest

from tests.crossed import jobs

SEEDS = range(*map(int, os.environ.get("CROSSED", "0:24").split(":")))
AT_ONCE = 12  # seeds a test

pytestmark = [pytest.mark.mpi, jobs.EXPECTED_WARNINGS]


@pytest.mark.parametrize("first", SEEDS[::AT_ONCE])
def test_crossed(world, alone, folder, first):
    seeds = range(first, min(first + AT_ONCE, SEEDS.stop))
    with jobs.worlds_within(world) as worlds:
        for case in jobs.drawn(seeds, world, alone, folder):
            jobs.resume(case, world, worlds)
