import contextlib
import itertools
import json
import threading

import numpy as np
import pytest

import hpcload
from hpcload import Loader, Permutation

pytestmark = pytest.mark.mpi


def cut(order, size):
    return [list(order)[k : k + size] for k in range(0, len(order), size)]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("n", [0, 2, 10, 21])
def test_global_batches_are_those_of_one_process(world, numbers, joined, n, workers):
    loader = Loader(world, numbers(n), global_batch_size=4, seed=9, workers=workers)
    for epoch in range(2):
        batches = list(loader)
        assert len(batches) == len(loader) == -(-n // 4)
        assert joined(batches) == cut(Permutation(n, 9, epoch), 4)
        for batch in batches:
            assert type(batch) is dict and batch["x"].shape == (len(batch["y"]), 2, 3)
            assert (batch["x"][:, 0, 0] == batch["y"]).all()


def test_a_short_last_batch_and_drop_last(world, numbers, joined):
    options = {"global_batch_size": 2, "shuffle": False}
    assert joined(Loader(world, numbers(5), **options)) == [[0, 1], [2, 3], [4]]
    assert joined(Loader(world, numbers(5), drop_last=True, **options)) == [[0, 1], [2, 3]]


def test_a_peek_loses_nothing_and_leaks_no_thread(world, numbers, joined):
    loader, before = (
        Loader(world, numbers(40), global_batch_size=4, workers=2),
        set(threading.enumerate()),
    )
    next(iter(loader))
    assert set(threading.enumerate()) == before
    assert joined(loader) == cut(Permutation(40), 4)


def test_a_pass_is_finished_by_its_last_batch(world, numbers, joined):
    loader = Loader(world, numbers(8), global_batch_size=4)
    for epoch in range(2):
        assert joined(itertools.islice(loader, 2)) == cut(Permutation(8, 0, epoch), 4)
        assert loader.epoch == epoch + 1
    for epoch in range(2, 4):
        batches = iter(loader)
        assert joined([next(batches), next(batches)]) == cut(Permutation(8, 0, epoch), 4)


def test_a_peek_at_the_only_batch_left_loses_nothing(world, numbers, joined):
    loader = Loader(world, numbers(8), global_batch_size=4)
    loader.load_state_dict({**loader.state_dict(), "position": 4})
    next(iter(loader))
    assert joined(loader) == cut(Permutation(8), 4)[1:]


@pytest.mark.parametrize("trains", [False, True])
def test_a_checkpoint_counts_no_peek(world, numbers, folder, trains):
    loader = Loader(world, numbers(12), global_batch_size=4)
    with hpcload.Run(world, folder, state={"loader": loader}, progress=False) as run:
        for _ in loader:
            if trains:
                run.step()
            break
    assert hpcload.load_checkpoint(folder)["loader"]["position"] == 4 * trains


@pytest.mark.parametrize("stop", range(1, 8))
def test_zipped_loaders_with_a_peek_resume_at_any_step(world, numbers, folder, stop):
    seen = []
    for end in stop, None:
        one, other = (Loader(world, numbers(12), global_batch_size=4) for _ in range(2))
        state = {"one": one, "other": other}
        with contextlib.suppress(KeyError), hpcload.Run(world, folder, state=state) as run:
            for _ in one.epochs(3):
                for a, b in zip(one, other):  # noqa: B905 - `strict` would ask both to the end
                    if run.global_step == end:
                        raise KeyError
                    assert (a["y"] == b["y"]).all()
                    seen += itertools.chain(*world.comm.allgather(a["y"].tolist()))
                    if run.global_step == 1:
                        next(iter(one))
                    run.step()
                    if run.global_step == end:
                        run.save()
    assert seen == [k for epoch in range(3) for k in Permutation(12, 0, epoch)]


def test_dropping_a_whole_batch_of_uneven_shards_is_refused(world, numbers, several):
    store = numbers(40 * world.size, placement="sharded")
    options = {"batch_size": 5, "shuffle": "local", "drop_last": True}
    assert len(Loader(world, store, **options)) == 8
    with pytest.raises(hpcload.ArgumentError, match=f"leave out {30 * (world.size - 1)} of"):
        Loader(world, store.subset(slice(30, None)), **options)


def test_epochs_move_on_after_a_break(world, numbers, joined):
    loader, firsts = Loader(world, numbers(40), global_batch_size=4), []
    for epoch in loader.epochs(3):
        firsts += joined(itertools.islice(loader, 1))
        assert firsts[-1] == Permutation(40, 0, epoch)[:4].tolist()
    assert len(firsts) == 3 and list(loader.epochs(3)) == []


def test_resumes_any_number_of_times_at_any_batch_size(world, alone, numbers, joined):
    store, seen = numbers(50), []
    single = Loader(alone, hpcload.Store.from_arrays(alone, store[:]), batch_size=7, seed=4)
    seen += next(iter(single))["y"].tolist()
    state = single.state_dict()
    for size in 3, 11, 5:
        loader = Loader(world, store, global_batch_size=size, workers=2)
        loader.load_state_dict(json.loads(json.dumps(state)))
        seen += itertools.chain(*joined(itertools.islice(loader, None if size == 5 else 1)))
        state = loader.state_dict()
        assert world.broadcast(state) == state
    assert seen == list(Permutation(50, 4)) and loader.epoch == 1


def test_a_state_of_other_data_is_refused(world, numbers):
    store = numbers(20)
    state = Loader(world, store.subset(slice(10)), batch_size=2).state_dict()
    for other in store, store.subset(slice(10, 20)):
        with pytest.raises(hpcload.ArgumentError, match="another data set"):
            Loader(world, other, batch_size=2).load_state_dict(state)


def test_different_seeds_name_both_sides(world, numbers, several):
    with pytest.raises(hpcload.MismatchError, match=r"rank 0 .*seed 0.*rank 1 .*seed 1"):
        Loader(world, numbers(8), batch_size=2, seed=world.rank)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_new_size_mid_epoch_loses_no_sample(world, numbers, joined, workers):
    loader, batches = Loader(world, numbers(30), global_batch_size=4, workers=workers), []
    for batch in loader:
        batches.append(batch)
        assert loader.indices.tolist() == batch["y"].tolist()
        loader.resize(global_batch_size=9)
    order = list(Permutation(30))
    assert joined(batches) == [order[:4], *cut(order[4:], 9)]


def test_assigning_by_locality_keeps_global_batches(world, numbers, joined, nodes):
    store = numbers(256 * world.size * 8, placement="sharded")
    batches = joined(Loader(world, store, batch_size=256))
    assert list(map(sorted, batches)) == list(
        map(sorted, cut(Permutation(len(store)), 256 * world.size))
    )
    stats = store.stats(total=True)
    assert stats.local_samples + stats.remote_samples == len(store)
    assert 0 < stats.remote_samples <= 0.06 * len(store)


@pytest.mark.parametrize("shards", ["block", "cyclic", "random"])
def test_shard_local_epochs_need_no_traffic(world, numbers, joined, shards):
    store = numbers(41, placement="sharded", shards=shards)
    loader = Loader(world, store, batch_size=5, shuffle="local")
    first, second = (np.concatenate([batch["y"] for batch in loader]).tolist() for _ in range(2))
    mine = hpcload.Shards(41, world.size, shards).indices(world.rank)
    assert sorted(first) == sorted(second) == sorted(mine) and first != second
    assert sorted(itertools.chain(*joined(loader))) == list(range(41))
    assert store.stats().remote_samples == 0


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_micro_batches_do_not_depend_on_the_ranks(world, numbers, placement):
    store = numbers(270, placement=placement)
    loader = Loader(world, store, global_batch_size=250, micro_batch_size=32)
    for batch, expected in zip(loader, cut(Permutation(270), 250), strict=True):
        pieces = list(loader.micro_batches(batch))
        assert all(np.shares_memory(piece["x"], batch["x"]) for piece in pieces)
        everyone = world.comm.allgather([piece["y"].tolist() for piece in pieces])
        assert list(itertools.chain(*everyone)) == cut(expected, 32)


def test_the_users_sampler_sets_the_order(world, numbers, joined):
    loader = Loader(world, numbers(9), global_batch_size=2, sampler=[8, 8, 1, 0, 3])
    assert joined(loader) == [[8, 8], [1, 0], [3]]


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 0}, {"batch_size": 1, "global_batch_size": 1}, {"batch_size": 1.5}],
)
def test_bad_batch_sizes(world, numbers, options):
    with pytest.raises(hpcload.HpcloadError, match="batch_size"):
        Loader(world, numbers(4), **options)


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
@pytest.mark.parametrize("shuffle", [True, "local"])
def test_a_loader_of_fewer_ranks_sees_all_of_its_parents_store(alone, numbers, placement, shuffle):
    loader = Loader(alone, numbers(100, placement=placement), batch_size=7, shuffle=shuffle)
    assert sorted(np.concatenate([batch["y"] for batch in loader])) == list(range(100))


def test_ranks_with_different_subsets_are_told(world, numbers, several):
    with pytest.raises(hpcload.MismatchError, match=r"4 rows .*, \[0, 1, 2, 3\] among them"):
        Loader(world, numbers(8).subset(slice(world.rank, world.rank + 4)), batch_size=2)
