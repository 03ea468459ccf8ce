"""Many parts are held as arrays, and read as a few are."""

import numpy as np
import pytest

from hpcload import DataError, Store
from hpcload.store.formats.series import Series
from tests.store.sources.reading import describe, read, same

ROWS = np.arange(36 * 6, dtype="i4").reshape(36, 2, 3)


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr("hpcload.store.formats.series.MANY", 2)
    monkeypatch.setattr("hpcload.store.formats.series._A_TASK", 5)


def write(folder):
    """Write parts of 0 to 8 rows, in several layouts."""
    layouts = np.asfortranarray, np.asfortranarray, np.array, lambda rows: rows.astype(">i4")
    for k, rows in enumerate(np.split(ROWS, np.cumsum(range(8)))):
        np.save(folder / f"x-{k}.npy", layouts[k // 2 % 4](rows))
        np.save(folder / f"y-{k}.npy", rows[:, 0, 0])


def test_packed_parts_give_the_same_rows(tmp_path):
    write(tmp_path)
    assert isinstance(describe(tmp_path)[0]["x"].sources, Series)
    same(read(tmp_path)["x"], ROWS)
    same(read(tmp_path / "y-[1-8].npy")["y"], ROWS[:, 0, 0])
    np.save(tmp_path / "y-7.npy", np.zeros(7))
    with pytest.raises(DataError, match=r"y-7.npy are float64"):
        read(tmp_path / "y-[1-8].npy")


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["sharded", "mapped"])
def test_the_index_in_node_memory(world, folder, monkeypatch, placement):
    monkeypatch.setattr("hpcload.store.sources.files._WORTH_SHARING", 100)
    if world.rank == 0:
        write(folder)
    world.barrier()
    with Store.open(world, folder, placement=placement) as store:
        same(store[::-1]["x"], ROWS[::-1])
