"""A collate function that joins nodes or makes an object: its batches cannot be cut."""

import collections
import copy
import itertools

import numpy as np
import pytest
import torch

from hpcload import ArgumentError, Loader

pytestmark = pytest.mark.mpi
GRAPHS = [{"x": np.full(k + 1, k), "y": k} for k in range(9)]


def join(samples):
    """It takes the labels out of its samples, as many collators do."""
    y = np.array([sample.pop("y") for sample in samples])
    return {"x": np.concatenate([sample["x"] for sample in samples]), "y": y}


class Fresh:
    def __len__(self):
        return len(GRAPHS)

    def __getitem__(self, k):
        return copy.deepcopy(GRAPHS[k])


class Graphs:
    def __init__(self, samples):
        vars(self).update(join(samples))
        self.count = len(samples)

    def __len__(self):
        return self.count

    def __getitem__(self, name):
        return getattr(self, name)


class Movable(Graphs):
    device = None

    def to(self, device):
        self.device = str(device)
        return self

    def __call__(self):
        raise AssertionError

    def __iter__(self):
        return iter((self.x, self.y))


def labels(piece):
    """Return the labels of whole graphs."""
    y = piece["y"].tolist()
    assert piece["x"].tolist() == [k for k in y for _ in range(k + 1)]
    return y


@pytest.mark.parametrize(
    ("collate", "options"),
    [
        (join, {"workers": 0}),
        (join, {"workers": 2, "device": "cpu", "pad": True}),
        (join, {"cost": np.ones(9)}),
        (Graphs, {"device": "cpu"}),
        (Movable, {"device": "cpu"}),
        (Graphs, {"processes": 1}),
    ],
)
def test_each_micro_batch_is_collated_and_each_sample_comes_once(world, collate, options):
    sizes = {"global_batch_size": 8, "micro_batch_size": 3, "shuffle": False}
    mine = []
    with Loader(world, Fresh(), collate=collate, **sizes, **options) as loader:
        peeked = [labels(piece) for piece in loader.micro_batches(loader.peek())]
        for step, batch in enumerate(loader):
            pieces = list(loader.micro_batches(batch))
            assert step or [labels(piece) for piece in pieces] == peeked
            for piece in [batch, *pieces]:
                if collate is Movable:
                    assert not len(piece) or piece.device == "cpu"
                else:
                    assert torch.is_tensor(piece["x"]) == ("device" in options)
            real = [labels(each) for each in [batch, *pieces]]
            if "pad" in options:
                assert all(len(each) == 3 for each in real[1:])
                real = [each["y"][each["valid"]].tolist() for each in [batch, *pieces]]
            assert real[0] == loader.indices.tolist() == [*itertools.chain(*real[1:])]
            mine += real[1:]
    everyones = sorted(itertools.chain(*world.comm.allgather(mine)))
    assert everyones == [[0, 1, 2], [3, 4, 5], [6, 7], [8]]


def test_a_changed_batch_is_refused_and_a_repacked_one_is_not(alone):
    def collate(samples):
        return np.array(samples), torch.tensor(samples)

    loader = Loader(alone, range(4), batch_size=4, micro_batch_size=2, collate=collate)
    x, y = next(iter(loader))
    assert len(list(loader.micro_batches((x, y)))) == 2
    for change in (
        lambda x, y: (x + 1, y),
        lambda x, y: (x, y.add_(1)),
        lambda x, y: (x.__iadd__(1), y),
    ):
        changed = change(*next(iter(loader)))
        with pytest.raises(ArgumentError, match="change each micro-batch"):
            list(loader.micro_batches(changed))


class Encoding(collections.UserDict):
    def to(self, device):
        return self


def test_a_rank_without_rows_gets_no_sample(world, several):
    def only_batch(collate):
        (batch,) = loader = Loader(world, Fresh(), batch_size=1, sampler=[5], collate=collate)
        assert len(list(loader.micro_batches(batch))) == (world.rank == 0)
        return batch

    graphs = only_batch(Movable)
    encoding = only_batch(lambda samples: Encoding(join(samples)))
    columns = only_batch(lambda samples: tuple(zip(*map(dict.values, samples), strict=True)))
    counted = only_batch(lambda samples: {"n": len(samples), "sum": join(samples)["y"].sum()})
    if world.rank:
        x, y = graphs.to("cpu")
        assert graphs is not None and not graphs
        assert len(graphs) == len(graphs.y) == len(graphs["y"]) == len(x) == len(y) == 0
        assert graphs.count == 0 and not hasattr(graphs, "edges")
        assert len(encoding.to("cpu")["y"]) == 0
        assert columns == ((), ()) and counted == {"n": 0, "sum": 0}


def test_an_object_cannot_be_padded(world):
    with pytest.raises(ArgumentError, match=r"pad=True .* must be a dict, not a Graphs"):
        list(Loader(world, Fresh(), batch_size=1, collate=Graphs, pad=True))


def test_an_empty_share_keeps_the_fields_of_pytorchs_list(world):
    pairs = [({"x": torch.ones(3)}, 7, "name")]
    loader = Loader(world, pairs, global_batch_size=1, collate=torch.utils.data.default_collate)
    [(inputs, labels, names)] = loader
    rows = len(loader.indices)
    assert (inputs["x"].shape, labels.shape, len(names)) == ((rows, 3), (rows,), rows)
