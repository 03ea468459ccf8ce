"""A data set that differs between ranks is refused, and one that only seems to is not."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

from hpcload import Loader, MismatchError, Store

pytestmark = pytest.mark.mpi
N = 300


def order(seed):
    return np.random.default_rng(seed).permutation(N)


def part(seed, data=range(N)):
    return random_split(data, [0.8, 0.2], torch.Generator().manual_seed(seed))[0]


def swapped(seed):
    """Return all indices in order, but for two neighbours."""
    indices = list(range(N))
    indices[101], indices[102 + seed] = indices[102 + seed], indices[101]
    return indices


class Holder:
    def __init__(self, make, n=N, **held):
        vars(self).update(held)
        self.make = make
        self.n = n
        self.reads = 0

    def __len__(self):
        return self.n

    def __getitem__(self, k):
        self.reads += 1
        return self.make(self, k)


class Record:
    def __init__(self, label):
        self.label = label
        self.handle = id(self)

    def __call__(self):
        """A graph of PyTorch Geometric can be called too."""


def hugging_face(seed):
    import datasets

    return datasets.Dataset.from_dict({"y": range(N)}).train_test_split(0.2, seed=seed)["train"]


def data_frame(seed):
    import pandas as pd

    table = pd.DataFrame({"y": order(seed)})
    return Holder(lambda self, k: self.table["y"].iloc[k], table=table)


def entropy():
    return np.random.default_rng().random()


def listed(seed):
    """Files in their own order within each class, so that the labels agree."""
    files = [f"/data/{k // 100}/{n}.png" for k, n in enumerate(order(seed))]
    return Holder(lambda self, k: (int(Path(self.files[k]).stem), k // 100), files=files)


BY_SEED = {
    "split": part,
    "nested": lambda seed: Subset(Subset(range(N), swapped(seed)), range(50)),
    "joined": lambda seed: ConcatDataset([range(1000), part(seed)]),
    "list": lambda seed: [{"y": int(k), "kind": 1} for k in order(seed)],
    "objects": lambda seed: [Record(k) for k in order(seed)],
    "array": lambda seed: np.arange(N * 40.0).reshape(N, 4, 10)[order(seed)],
    "constant": lambda seed: np.full(N, seed),
    "tensors": lambda seed: TensorDataset(torch.arange(N), torch.from_numpy(order(seed))),
    "cases": lambda seed: [Path(f"/data/case{k}/image.nii") for k in order(seed)],
    "files": listed,
    "wrapped": lambda seed: Holder(
        lambda self, k: (self.inner[k], entropy(), random.random()), 240, inner=part(seed)
    ),
    "indexed": lambda seed: Holder(lambda self, k: (k, self.order[k]), order=order(seed)),
    "frame": data_frame,
    "hugging face": hugging_face,
}


@pytest.mark.parametrize("kind", BY_SEED)
def test_only_a_data_set_of_a_ranks_own_seed_is_refused(world, several, kind):
    Loader(world, BY_SEED[kind](0), batch_size=1)
    own = BY_SEED[kind](int(world.rank == world.size - 1))
    with pytest.raises(MismatchError, match=r"same data set, but data.*one seed"):
        Loader(world, own, batch_size=1)
    with pytest.raises(MismatchError, match="same data set"):
        Store.from_dataset(world, own)


def test_subsets_of_a_store_and_orders_must_agree_in_every_row(world, several, numbers):
    store = numbers(N)
    own = store.subset(swapped(world.rank))
    split = store.split([0.5, 0.5], seed=world.rank)[0]
    for data in own, split, Subset(own, range(9)):
        with pytest.raises(MismatchError):
            Loader(world, data, batch_size=1)
    for name in "weights", "sampler":
        with pytest.raises(MismatchError):
            iter(Loader(world, store, batch_size=1, **{name: swapped(world.rank)}))


def test_what_a_rank_may_have_of_its_own_is_no_difference(world, several):
    rank = world.rank
    local = [f"/scratch/{os.getpid()}/rank{rank}_{k}.{rank}" for k in range(N)]
    cache = [k if k % world.size == rank else None for k in range(N)]
    noise = np.random.default_rng(rank).random(N)
    correct = [
        local,
        [{"file": Path(file), "rank": rank, "y": k % 3} for k, file in enumerate(local)],
        np.arange(N) * (1 + 1e-7 * rank),
        Holder(lambda self, k: (k, self.rank, self.files[k]), rank=rank, files=local, cache=cache),
        Holder(lambda self, k: k + random.random() + entropy(), handles=order(rank)),
        Holder(lambda self, k: (k * 7 % 3, self.noise[k]), noise=noise),
        Holder(lambda self, k: self.rng.random(), rng=np.random.default_rng(rank), seen=noise),
        Holder(lambda self, k: 1 / 0, seen=noise, sparse=torch.eye(3).to_sparse()),
    ]
    before = random.getstate()
    for data in correct:
        Loader(world, data, batch_size=1)
        assert getattr(data, "reads", 0) <= 16
    assert correct[3].reads == 0 and random.getstate() == before


def test_the_size_of_a_data_set_costs_nothing(world):
    rows = np.broadcast_to(np.float32(1), (10**12, 1000))
    for data in range(10**15), rows, Subset(rows, range(10**11)):
        assert len(Loader(world, data, global_batch_size=10)) == len(data) // 10
