import numpy as np
import pytest

from hpcload import check_replicas, repair_replicas

pytestmark = pytest.mark.mpi


def model():
    return {"w": np.ones((50, 4), np.float32), "deep": {"b": np.arange(3)}}


def test_one_bit_is_found_and_repaired(world, several):
    arrays, odd = model(), 0 if world.size > 2 else 1
    assert check_replicas(world, arrays) == repair_replicas(world, arrays) == []
    arrays["w"].view(np.uint32)[17, 2] ^= world.rank == odd
    assert check_replicas(world, arrays) == repair_replicas(world, arrays) == [odd]
    assert (arrays["w"] == 1).all()


def test_memory_order_is_no_difference(world):
    values = np.arange(6.0).reshape(2, 3)
    assert check_replicas(world, {"w": values.copy("F" if world.rank else "C")}) == []


def test_the_newest_version_beats_the_majority(world):
    arrays, last = model(), world.size - 1
    arrays["deep"]["b"] += 5 * (world.rank == last)
    assert repair_replicas(world, arrays, version=int(world.rank == last)) == list(range(last))
    assert arrays["deep"]["b"].tolist() == [5, 6, 7]
