import time

import numpy as np
import pytest

import hpcload
from hpcload import stream
from hpcload.exchange import relay

pytestmark = pytest.mark.mpi
ARRAYS = {
    "big": np.arange(50_000, dtype=np.float32).reshape(100, 500),
    "strided": np.arange(6000).reshape(60, 100)[::2].T,
    "swapped": np.arange(5, dtype=">i2"),
    "scalar": np.array(2.5),
    "empty": np.empty((0, 3), np.uint8),
}


def sent(world, root=0):
    return ARRAYS if world.rank == root else None


def test_receivers_need_know_nothing_in_advance(world):
    root, landed, reports = world.size - 1, [], []
    got = stream(
        world,
        sent(world, root),
        root=root,
        chunk_bytes=9001,
        priority={"scalar": 2, "swapped": 1, "big": -1},
        on_tensor=lambda name, array: landed.append((name, array.tolist())),
        progress=reports.append,
    )
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(got[name], array, strict=True)
    order = ["scalar", "swapped", "strided", "empty", "big"] * (world.rank != root)
    assert landed == [(name, ARRAYS[name].tolist()) for name in order]
    if world.size > 1:
        assert [report.chunks for report in reports] == list(range(1, 30))
        assert (reports[-1].percent, reports[-1].bytes) == (100, 224_018)


def test_chosen_ranks_only(world, several):
    got = stream(world, sent(world), to=[world.size - 1], progress=True)
    assert (got is not None) == (world.rank in (0, world.size - 1))


def test_a_slow_receiver_holds_the_sender_back(world, several, folder):
    ahead = []

    def report(progress):
        if world.rank == 0:
            (folder / str(progress.chunks)).touch()
        elif progress.chunks == 1:
            time.sleep(0.3)
            ahead.append(len(list(folder.iterdir())))

    stream(world, sent(world), to=[1], chunk_bytes=1000, window=3, progress=report)
    assert all(count <= 6 for count in ahead)


def test_failures_raise_on_all_ranks_and_name_the_tensor(world, several, monkeypatch):
    last = world.rank == world.size - 1
    with pytest.raises(hpcload.DeadlineError, match="'big'"):
        stream(
            world,
            sent(world),
            chunk_bytes=1000,
            deadline=0.3,
            progress=lambda _: time.sleep(0.4 * last),
        )
    with pytest.raises(Exception, match="division by zero"):
        stream(world, sent(world), on_tensor=lambda *_: 1 / 0)
    with monkeypatch.context() as patch:
        if last:
            checksum = relay._checksum
            patch.setattr(relay, "_checksum", lambda data: checksum(data) ^ (len(data) == 10))
        with pytest.raises(hpcload.DataError, match=r"'swapped'.*checksum"):
            stream(world, sent(world))
    assert stream(world, sent(world))["scalar"] == 2.5


def test_bad_arguments(world):
    with pytest.raises(TypeError, match="dict of arrays"):
        stream(world, None)
    with pytest.raises(hpcload.ArgumentError, match="priority names 'x'"):
        stream(world, sent(world), priority={"x": 1})


def test_a_tensor_that_cannot_be_read_raises_on_all(world, several):
    torch = pytest.importorskip("torch")
    odd = {"fine": torch.ones(99), "void": torch.ones(3, device="meta"), "late": torch.ones(99)}
    with pytest.raises(hpcload.DataError, match="'void' cannot be read"):
        hpcload.stream(world, odd, chunk_bytes=16)
    turned = torch.arange(35.0).view(5, 7).T
    assert hpcload.stream(world, {"t": turned}, chunk_bytes=16)["t"].equal(turned)
