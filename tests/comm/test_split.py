import numpy as np
import pytest

import hpcload
from hpcload.comm.world import context_of


@pytest.mark.mpi
def test_parts_keep_the_order_of_the_ranks_and_work_apart(world):
    ranks = range(world.rank % 2, world.size, 2)
    with world.split(np.int64(2**40 * (world.rank % 2))) as part:
        assert (part.rank, part.size) == (world.rank // 2, len(ranks))
        for _ in range(1 + world.rank % 2):
            assert part.allreduce(np.array([world.rank])) == sum(ranks)
        assert context_of(part).began == context_of(world).began
        assert context_of(part).watchdog.timeout == 120
    assert not context_of(world).parts


@pytest.mark.mpi
@pytest.mark.parametrize("color", [-1, None, 0.5, "a", True])
def test_one_bad_color_is_refused_on_every_rank(world, color):
    with pytest.raises(hpcload.HpcloadError, match="color must be"):
        world.split(color if world.rank == world.size - 1 else 0)
    world.barrier()


@pytest.mark.mpi
def test_errors_name_the_ranks_of_the_world_and_parts_close_with_it(world):
    with world.split(0) as copy:
        inner = copy.split(min(world.rank, 1)).split(0)
        if inner.size > 1:
            with pytest.raises(hpcload.MismatchError, match=r"rank 1 on .* but rank 2 on"):
                inner.allreduce(np.zeros(1 + inner.rank))
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        inner.barrier()


@pytest.mark.mpi
def test_a_sample_that_parts_share_counts_once(world, several):
    with world.split(world.rank) as part:
        metrics = hpcload.Metrics(world)
        for batch in hpcload.Loader(part, np.arange(10.0), batch_size=4):
            metrics.add("all", batch.mean())
            if world.rank == world.size - 1:
                metrics.add("last", batch)
        metrics.add("after", 2.0, 10)
        found = metrics.reduce()
        assert {k: (x.mean, x.weight) for k, x in found.items()} == {
            "all": (pytest.approx(4.5), 10),
            "last": (4.5, 10),
            "after": (2, 10),
        }
        metrics.add("norm", world.rank)
        with pytest.raises(hpcload.ArgumentError, match="other values of 'norm'"):
            metrics.reduce()
