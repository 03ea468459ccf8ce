import errno
import os
import shutil

import numpy as np
import pytest
import torch

from hpcload import load_checkpoint
from hpcload.trees.pieces import Piece, Sharded
from tests.checkpoint.jobs import flip, job, noise, on_first

pytestmark = pytest.mark.mpi
BASE = 1 << 21  # bytes
LITTLE = 100_000  # bytes: an adapter, the generators and a manifest


def disk_use(folder):
    files = (path.stat() for path in folder.glob("checkpoints/**/*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in files}.values())


def train(ours, steps):
    paths = []
    for step in steps:
        ours.state["adapter"][:] = step
        paths.append(ours.save(step))
    return paths


def arrays(adapter=20_000):
    return {"base": noise(BASE), "adapter": noise(adapter)}


def test_frozen_parameters_are_written_once_on_any_rank_count(world, alone, folder):
    def go(world, steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.Linear(512, 256))
        model[0].requires_grad_(False)
        with job(world, folder, {"model": model}, keep=None) as ours:
            for step in steps:
                model[1].weight.data.fill_(step)
                ours.save(step)
        return model

    model = go(world, [1, 2])
    on_first(world, lambda: go(alone, [3]))
    go(world, [4])
    assert disk_use(folder) < BASE + 4 * (model[1].weight.nbytes + LITTLE)
    saved = load_checkpoint(folder)["model"]
    assert saved["0.weight"].equal(model[0].weight)
    assert (saved["1.weight"] == 4).all()


@pytest.mark.parametrize(("adapter", "copies"), [(20_000, 1), (BASE // 2, 2)])
def test_unchanged_arrays_are_found_without_a_hint(world, folder, adapter, copies):
    with job(world, folder, arrays(adapter), keep=None) as ours:
        train(ours, range(5))
    assert disk_use(folder) < copies * BASE + 5 * (adapter + LITTLE)


def test_each_checkpoint_can_be_copied_away_whole(world, folder):
    with job(world, folder / "run", arrays(), keep=2) as ours:
        paths = train(ours, range(4))
    for step in 2, 3:
        on_first(world, lambda step=step: shutil.copytree(paths[step], folder / str(step)))
    on_first(world, lambda: shutil.rmtree(folder / "run"))
    for step in 2, 3:
        saved = load_checkpoint(folder / str(step))
        assert np.array_equal(saved["base"], noise(BASE))
        assert (saved["adapter"] == step).all()


def test_a_frozen_array_that_changes_is_written_again(world, folder):
    state = arrays() | {"bias": np.zeros(4)}
    with job(world, folder, state, keep=None) as ours:
        train(ours, range(3))
        state["bias"][0] = 1
        (biased,) = train(ours, [3])
        assert disk_use(folder) < BASE + 4 * LITTLE
        state["base"][1234] = -1
        (changed,) = train(ours, [4])
    assert [load_checkpoint(x)["base"][1234] == -1 for x in (biased, changed)] == [False, True]
    assert [load_checkpoint(x)["bias"][0] for x in (biased, changed)] == [1, 1]


class Rows:
    """An array of which each rank holds one row."""

    def __init__(self, world):
        self.world = world
        self.row = noise(BASE, world.rank).reshape(1, -1)

    def state_dict(self):
        piece = Piece((self.world.rank, 0), self.row)
        return {"w": Sharded("array", "float64", (self.world.size, BASE // 8), [piece])}

    def load_state_dict(self, state):
        raise AssertionError("only load_checkpoint reads it")


def test_pieces_are_linked_until_they_change(world, folder):
    rows = Rows(world)
    with job(world, folder, arrays() | {"rows": rows}, keep=None) as ours:
        train(ours, range(3))
        assert disk_use(folder) < (1 + world.size) * BASE + 3 * LITTLE
        if world.rank == world.size - 1:
            rows.row[0, 0] = -1
        train(ours, [3])
    expected = np.stack([noise(BASE, rank) for rank in range(world.size)])
    expected[-1, 0] = -1
    assert np.array_equal(load_checkpoint(folder)["rows"]["w"], expected)


def test_each_rank_gets_its_own_linked_array_back(world, folder):
    with job(world, folder, arrays() | {"own": noise(BASE, world.rank + 1)}) as ours:
        train(ours, range(3))
    assert disk_use(folder) < (1 + world.size) * BASE + 3 * LITTLE
    with job(world, folder, arrays() | {"own": noise(BASE)}) as ours:
        assert np.array_equal(ours.state["own"], noise(BASE, world.rank + 1))


def test_a_completion_writes_only_what_has_changed(world, folder):
    state = arrays(BASE // 2)
    with job(world, folder, state) as ours:
        path = ours.save(1, resumable=False)
        state["adapter"][:] = 7
        ours.save(1, completes=True)
    assert disk_use(folder) < 2 * BASE + LITTLE
    assert np.array_equal(load_checkpoint(path)["adapter"], noise(BASE // 2))
    assert (load_checkpoint(folder)["adapter"] == 7).all()


def test_a_damaged_file_is_not_linked_again(world, folder):
    with job(world, folder, arrays()) as ours:
        *_, path = train(ours, range(3))
        on_first(world, lambda: flip(next(path.glob("shared-*"))))
        (path,) = train(ours, [3])
    assert np.array_equal(load_checkpoint(path)["base"], noise(BASE))


def test_without_links_all_is_written_again(world, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with job(world, folder, arrays()) as ours:
        paths = train(ours, range(3))
    assert all(np.array_equal(load_checkpoint(path)["base"], noise(BASE)) for path in paths)
