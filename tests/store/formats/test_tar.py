"""Tar archives against `tarfile` and GNU tar, whole and damaged."""

import gzip
import io
import os
import subprocess
import tarfile
import tracemalloc
import types

import numpy as np
import pytest

from hpcload import DataError
from hpcload.store import progress
from hpcload.store.formats.samples.tar_headers import members
from tests.store.sources.reading import describe, one, read, texts
from tests.store.sources.test_sample_files import shard


def check_against_tarfile(path):
    with tarfile.open(path) as archive:
        files = [each for each in archive if each.isfile() or each.islnk()]
        expected = [(os.fsencode(each.name), archive.extractfile(each).read()) for each in files]
    data = path.read_bytes()
    found = [(each.name, data[each.start : each.stop]) for each in members(io.BytesIO(data), False)]
    assert found == expected and len(found) == 6


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    deep = root / ("d" * 80) / ("é" * 30)
    deep.mkdir(parents=True)
    for size, path in (0, root / "a"), (512, root / "b=\n"), (513, deep / "c"), (3, root / "e"):
        path.write_bytes(np.random.default_rng(size).bytes(size))
    os.link(root / "b=\n", root / "f")
    os.link(root / "b=\n", deep / "g")
    os.mkfifo(root / "pipe")
    return root


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_what_tarfile_writes(tree, tmp_path, form):
    with tarfile.open(tmp_path / "a.tar", "w", format=form, pax_headers={"comment": "x"}) as out:
        out.add(tree, "tree")
    check_against_tarfile(tmp_path / "a.tar")


@pytest.mark.parametrize("form", ["ustar", "gnu", "oldgnu", "posix"])
def test_what_tar_writes(tree, tmp_path, form):
    command = ["tar", "cf", "a.tar", "--sort=name", f"--format={form}", "tree"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    check_against_tarfile(tmp_path / "a.tar")


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_more_than_8_gib(tmp_path, form):
    large = tarfile.TarInfo("a.bin")
    large.size = 9 << 30
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(large.tobuf(form))
        file.seek(large.size, os.SEEK_CUR)
        file.write(tarfile.TarInfo("b.bin").tobuf(form) + bytes(1024))
    assert describe(tmp_path / "a.tar")[0]["bin"].sources[0].lengths().tolist() == [9 << 30, 0]


def test_any_flipped_bit_in_gzip_is_found(tmp_path):
    rng = np.random.default_rng(0)
    rows = {f"{k}.bin": rng.bytes(3000) for k in range(10)}
    good = gzip.compress(shard(tmp_path / "a.tar", rows).read_bytes())
    path = tmp_path / "a.tar.gz"
    for at in [*range(2000, 28_000, 2000), len(good) - 6]:
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(DataError, match=r"a\.tar\.gz"):
            describe(path)


@pytest.mark.parametrize("name", ["a.npz", "a.npy.gz"])
def test_the_last_block_of_an_array_tests_the_whole_checksum(tmp_path, name):
    values = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    path = tmp_path / name
    if name == "a.npz":
        np.savez(path, x=values)
    else:
        with gzip.open(path, "wb") as file:
            np.save(file, values)
    data = bytearray(path.read_bytes())
    data[30_000] ^= 1
    path.write_bytes(data)
    parts = describe({"x": path})[0]["x"]
    with pytest.raises(DataError, match=r"it is damaged: .*CRC"):
        list(parts.pieces(90_000, 100_000, parts.form.empty))


def test_members_beyond_an_empty_block_are_not_dropped(tmp_path):
    path = shard(tmp_path / "a.tar", {"a.txt": b"a", "b.txt": b"b", "c.txt": b"c"})
    data = path.read_bytes()
    path.write_bytes(data + data)
    with pytest.raises(DataError, match="joined with cat"):
        read(path)
    path.write_bytes(data[:1024] + bytes(512) + data[1536:])
    with pytest.raises(DataError, match="damaged at byte 1,024"):
        read(path)


def test_dots_in_stems_cost_linear_memory(tmp_path):
    path = shard(tmp_path / "a.tar", {f"{k}.{k * 37:06}.jpg": b"x" for k in range(2000)})
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"2,000 different extensions.*first dot"):
            describe(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert texts(one(path, "000037.jpg", missing=b""))[:3] == ["", "x", ""]


def test_indexing_shows_progress(tmp_path):
    path = shard(tmp_path / "a.tar", {f"{k}.txt": b"x" for k in range(50)})
    channel = types.SimpleNamespace(beats=0)
    with progress.reported_to(channel):
        describe(path)
    assert channel.beats >= 50


def test_numbered_frames_are_not_the_fields_of_one_sample(tmp_path):
    path = tmp_path / "a.tar"
    with tarfile.open(path, "w") as archive:
        for k in range(1001):
            archive.addfile(tarfile.TarInfo(f"frame.{k:04}.png"))
    with pytest.raises(DataError, match="ends at its first dot"):
        describe(path)
    assert describe({"x": (path, "0007.png")})[0]["x"].rows == 1
