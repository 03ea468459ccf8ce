"""What loaders tell the layers beside them of the batch that a step will consume."""

import numpy as np
import pytest
import torch

from hpcload import Loader, Sampler, Store
from hpcload.comm.world import context_of
from hpcload.loader.position.feed import feed_of

pytestmark = pytest.mark.mpi


@pytest.fixture
def updates(world):
    feed = feed_of(context_of(world))
    with feed.watched(None, ()):  # forgets the loaders of other tests
        yield feed.updates


def numbers(world, n, **options):
    rows = np.array_split(np.arange(n), world.size)[world.rank]
    return Loader(world, Store.from_arrays(world, {"x": rows}), **options)


class Hearing:
    def __init__(self, updates):
        self.updates = updates
        self.heard = []
        updates.listen(self)

    def before_delivery(self):
        self.heard.append(self.updates.share())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad": True},
        {"shuffle": "local", "micro_batch_size": 2},
        {"shuffle": "blocks"},
        {"micro_batch_size": 2},
        {"micro_batch_size": 2, "pad": True},
        {"cost": np.arange(25) + 1},
        {"cost": np.arange(25) + 1, "micro_batch_cost": 40},
    ],
)
def test_a_share_has_the_real_rows_of_a_batch_and_its_micro_batches(world, updates, options):
    def real(batch):
        return int(batch["valid"].sum()) if "pad" in options else len(batch["x"])

    loader = numbers(world, 25, global_batch_size=12, **options)
    serials = []
    for batch in loader:
        share = updates.share()
        assert (share.rows, share.micro, share.stepped) == (real(batch), None, False)
        assert share.total == sum(world.comm.allgather(share.rows))
        assert len(set(world.comm.allgather(share.serial))) == 1
        serials.append(share.serial)
        micros = []
        for piece in loader.micro_batches(batch):
            assert updates.share()[1:3] == (real(piece), share.total)
            if share.micro_batches:
                micros.append(updates.share().micro)
                serials.append(updates.share().serial)
        assert sorted(np.concatenate(world.comm.allgather(micros))) == [*range(share.micro_batches)]
        assert updates.share() == share
        updates.on_update()
        assert updates.share() == share._replace(stepped=True)
    assert len(set(serials)) == len(serials) >= 3
    assert updates.share() is None


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_a_look_at_other_data_is_not_the_share(world, updates, when):
    loader = numbers(world, 13, global_batch_size=5)
    other = numbers(world, 4, global_batch_size=2)
    totals = []
    for _ in range(2):
        if when == "before":
            next(iter(other))
        for _ in loader:
            if when == "between":
                next(iter(other))
                list(other)
                next(iter(other))
            share = updates.share()
            totals.append((share.total, share.mixed))
            updates.on_update()
            if when == "after":
                next(iter(other))
    assert totals == [(5, False), (5, False), (3, False)] * 2


def test_zipped_loaders_tell_whether_their_fractions_differ(world, several, updates):
    first = numbers(world, 40 * world.size, batch_size=4)
    for size, mixed in (2 * world.size, False), (1, True):
        for _ in zip(range(3), first, numbers(world, 50, global_batch_size=size), strict=False):
            share = updates.share()
            updates.on_update()
        assert (share.rows, share.mixed) == (4, mixed)


@pytest.mark.parametrize(("workers", "n", "every"), [(0, 9, 1), (1, 9, 1), (1, 5, 1), (1, 17, 2)])
def test_a_dataloader_that_reads_ahead_is_followed(world, updates, workers, n, every):
    sampler = Sampler(n, world.rank, world.size, global_batch_size=4)
    loader = torch.utils.data.DataLoader(
        range(n), batch_sampler=sampler, num_workers=workers, collate_fn=list
    )
    for _ in sampler.epochs(2):
        for k, batch in enumerate(loader, 1):
            share = updates.share()
            assert share[1:3] == (len(batch), sum(world.comm.allgather(len(batch))))
            assert not share.stepped
            if k % every == 0:
                updates.on_update()
                assert updates.share() == share._replace(stepped=True)


def test_listeners_hear_of_each_share_before_the_next_replaces_it(world, updates):
    loader = numbers(world, 4 * world.size, batch_size=2, micro_batch_size=1)
    listener = Hearing(updates)
    told = []
    delivered = []
    updates.on_indices.append(told.append)
    for batch in loader:
        delivered.append(batch["x"])
        list(loader.micro_batches(batch))
    updates.on_indices.clear()
    updates.ignore(listener)
    assert [each and each.rows for each in listener.heard] == [None, *[2, 1, 1, 2] * 2]
    np.testing.assert_array_equal(told, delivered)
