import collections
import dataclasses

import numpy as np
import pytest
import torch

import hpcload
from hpcload.trees import walk

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    pair: Pair
    rest: list


def tree(k):
    inner = Frozen(Pair(np.full(2, k, "f4"), np.full((), k, "f8")), [(np.full(1, k, "f4"),)])
    return collections.OrderedDict(a=inner, b={"c": np.full(3, k, "f4"), "none": None})


def assert_is(found, k):
    assert type(found) is collections.OrderedDict and found["b"]["none"] is None
    inner = found["a"]
    kinds = [type(each) for each in (inner, inner.pair, inner.rest, inner.rest[0])]
    assert kinds == [Frozen, Pair, list, tuple]
    assert [(x == k).all() for _, x in walk.leaves(found) if x is not None] == [True] * 4


def test_types_are_kept_and_the_original_is_left_alone():
    given = tree(1)
    assert_is(walk.map_leaves(lambda _, x: x if x is None else x + 1, given), 2)
    assert_is(given, 1)


def test_a_state_dict_keeps_the_versions_of_its_layers():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert walk.map_leaves(lambda _, x: x + 1, state)._metadata == state._metadata


def test_an_update_rebuilds_only_what_is_immutable():
    inner = [1]
    given = {"pair": Pair(inner, 2)}
    assert walk.map_leaves(lambda _, x: x * 10, given, make=walk.update) is given
    assert given == {"pair": Pair([10], 20)} and given["pair"].x is inner


@pytest.mark.mpi
def test_gradients_means_streams_and_replicas_take_any_tree(world):
    mean = (world.size - 1) / 2
    grads = hpcload.Gradients(world, tree(0))
    grads.add(tree(world.rank))
    assert_is(grads.reduce(), mean)
    assert_is(hpcload.stream(world, None if world.rank else tree(7), priority={"b/c": 1}), 7)
    mine = tree(world.rank)
    assert hpcload.check_replicas(world, mine) == list(range(1, world.size))
    assert hpcload.federated_average(world, mine) is mine
    assert_is(mine, mean)
    hpcload.repair_replicas(world, mine := tree(world.rank + 3))
    assert_is(mine, 3)


@pytest.mark.mpi
def test_a_collated_dataclass_goes_to_the_device_and_into_micro_batches(alone):
    def collate(samples):
        return Frozen(Pair(np.array(samples), np.array(samples) * 2), list(samples))

    options = {"batch_size": 4, "micro_batch_size": 2, "shuffle": False, "device": "cpu"}
    loader = hpcload.Loader(alone, range(4), collate=collate, **options)
    _, last = loader.micro_batches(next(iter(loader)))
    assert type(last) is Frozen and last.rest == [2, 3]
    assert torch.equal(last.pair.y, torch.tensor([4, 6]))


def test_a_dict_that_mirrors_its_contents_becomes_a_plain_one():
    class Mirror(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    assert type(walk.map_leaves(lambda _, x: x + 1, Mirror(w=1))) is dict
