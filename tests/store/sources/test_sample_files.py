"""Token files, tar shards and folders; and headers that are not as they should be."""

import contextlib
import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from hpcload import ArgumentError, ArgumentTypeError, DataError, Field
from tests.store.sources.reading import describe, one, read, same, texts


def megatron(prefix, documents):
    sequences = [np.uint16(each) for document in documents for each in document]
    lengths = np.int32([len(each) for each in sequences])
    bounds = np.cumsum([0, *map(len, documents)])
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(bounds))
    places = 2 * (np.cumsum(lengths, dtype="i8") - lengths)
    prefix.with_suffix(".idx").write_bytes(head + b"".join([lengths, places, bounds]))
    prefix.with_suffix(".bin").write_bytes(b"".join(sequences))


def shard(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def test_raw_values(tmp_path):
    np.arange(4, dtype="u2").tofile(tmp_path / "train-2.bin")
    np.arange(4, 6, dtype="u2").tofile(tmp_path / "train-10.bin")
    same(one(tmp_path / "train-*.bin", raw="uint16"), np.arange(6, dtype="u2"))
    same(one(tmp_path, raw=("u2", 2), dtype="i8"), np.arange(6).reshape(3, 2))
    with pytest.raises(DataError, match="4 bytes are no whole number of int64"):
        one(tmp_path, raw="i8")
    with pytest.raises(DataError, match="raw="):
        one(tmp_path)


@pytest.mark.parametrize("name", ["corpus.bin", "corpus.idx", "corpus", "corpus*", ""])
def test_megatron_documents(tmp_path, name):
    megatron(tmp_path / "corpus", [[[1, 2], [3]], [], [[65535]]])
    assert read(tmp_path / name) == {"tokens": [[1, 2, 3], [], [65535]]}


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tar_shards(tmp_path, mode):
    long = "d.1/" + "n" * 120
    members = {
        f"{long}.JPG": b"ab",
        f"{long}.cls": b"7\n",
        f"{long}.seg.png": b"",
        "d.1/._x.jpg": b"?",
    }
    shard(tmp_path / "0.tar", members, mode)
    shard(tmp_path / "1.tar", {"b.cls": b"-1", "b.jpg": b"c" * 600, "b.seg.png": b"s"}, mode)
    whole = read(tmp_path)
    assert texts(whole["jpg"]) == ["ab", "c" * 600] and texts(whole["seg.png"]) == ["", "s"]
    same(whole["cls"], np.array([7, -1]))
    assert texts(one(tmp_path, "__key__")) == [long, "b"]
    assert describe(tmp_path)[0]["jpg"].sample_name(1) == f"b.jpg in {tmp_path}/1.tar"


def test_tar_shards_with_something_missing(tmp_path):
    path = shard(tmp_path / "a.tar", {"a.txt": b"x", "a.cls": b"1", "b.txt": b"y", "c.cls": b"2"})
    with pytest.raises(DataError, match=r"'c' has no .txt"):
        read(path)
    assert one(path, "cls", missing=-1).tolist() == [1, -1, 2]
    assert texts(one(path, "txt", missing=b"")) == ["x", "y", ""]
    for size in 1024, 1100, 1537:
        path.write_bytes(shard(path, {"a.txt": b"x", "b.txt": b"yy"}).read_bytes()[:size])
        with pytest.raises(DataError, match="truncated"):
            read(path)


def test_class_folders_are_numbered_as_by_torchvision(tmp_path):
    names = [
        "10/a.png",
        "2/10.JPG",
        "2/2.jpg",
        "2/more/1.jpeg",
        "Z [1]/x.png",
        "_bg/y.png",
        "a/z.png",
    ]
    for name in [*names, "2/notes.txt", "2/.hidden.png", "labels.csv", ".cache/x.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    whole, parts = read(tmp_path), describe(tmp_path)[0]
    assert texts(whole["image"]) == names and whole["label"].tolist() == [0, 1, 1, 1, 2, 3, 4]
    assert parts["label"].form.categories == ("10", "2", "Z [1]", "_bg", "a")
    assert parts["image"].sample_name(3) == f"{tmp_path}/{names[3]}"
    assert list(read(tmp_path / "10")) == ["image"]
    (tmp_path / "b").mkdir()
    with pytest.raises(DataError, match="b holds no images"):
        read(tmp_path)


def files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_images_by_glob_and_by_list(tmp_path):
    names = ["a/2.jpg", "a/10.JPG", "b/c/[1].png"]
    files(tmp_path, *names, "a/notes.txt")
    for paths, order in (
        (tmp_path / "**/*.*[gG]", names),
        ([tmp_path / name for name in names[::-1]], names[::-1]),
        ([tmp_path / "b/c/*.png", tmp_path / names[0]], [names[2], names[0]]),
    ):
        assert list(read(Field(paths))) == ["image"]
        assert texts(one(paths)) == texts(one(paths, "path")) == order
    assert texts(one(tmp_path / "b/*/../../a/2.jpg")) == names[:1]
    assert texts(read({"path": tmp_path})["path"]) == [names[1], names[0], names[2]]
    with pytest.raises(DataError, match=r"3\.jpg\): no such file\.$"):
        one([tmp_path / "a/2.jpg", tmp_path / "a/3.jpg"])
    with pytest.raises(DataError, match="Braces are not expanded"):
        one(tmp_path / "a/{1..2}.jpg")


def test_classes_numbered_as_in_another_folder(tmp_path):
    files(tmp_path, "cat/1.jpg", "eel/1.jpg")
    label = Field(tmp_path, "label", categories=["eel", "dog", "cat"])
    assert read(label)["label"].tolist() == [2, 0]
    assert describe(label)[0]["label"].form.categories == ("eel", "dog", "cat")
    with pytest.raises(DataError, match="class 'eel' is not among 'cat', 'dog'"):
        one(tmp_path, "label", categories=["cat", "dog"])


def test_a_folder_of_other_files(tmp_path):
    for k in range(11):
        (tmp_path / f"{k:02}.wav").write_text(f"RIFF{k}")
    (tmp_path / "README.md").write_text("Sounds")
    (tmp_path / "metadata.csv").write_text("name,n\na,1\n")
    assert texts(read(tmp_path)["bytes"]) == [f"RIFF{k}" for k in range(11)]


def test_fields_over_parts(tmp_path):
    for name in "x-0", "x-2", "x-3", "y-0", "y-2", "y-3":
        np.save(tmp_path / name, [int(name[2])])
    assert {k: v.tolist() for k, v in read(tmp_path).items()} == {"x": [0, 2, 3], "y": [0, 2, 3]}
    assert one([tmp_path / "x-3.npy", tmp_path / "x-[02].npy"]).tolist() == [3, 0, 2]


def npy(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy((10**15, 0)), "hold no values"),
        (npy((10**15, 10**15)), "no array can have"),
        (npy((0, 10**30)), "no array can have"),
        (npy((-1, 0)), "no array can have"),
        (pickle.dumps([1]), "a pickle"),
        (zipped(), "no .npy arrays"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\xfd7zXZ....", "not by gzip"),
    ],
)
def test_the_true_cause(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(DataError, match=message) as caught:
        one(tmp_path / "a")
    assert "truncated" not in str(caught.value)


def test_bad_arguments(tmp_path):
    np.save(path := tmp_path / "a.npy", [1])
    with pytest.raises(ArgumentTypeError, match=r"key must be the name.*not 0"):
        read({"x": (path, 0)})
    with pytest.raises(ArgumentTypeError, match=r"Field\(\[...\]\)"):
        read({"x": [path] * 3})
    with pytest.raises(ArgumentTypeError, match="dtype must be a NumPy dtype"):
        Field(path, dtype="f3")
    with pytest.raises(ArgumentError, match="each name once"):
        Field(path, categories=["a", "a"])


@pytest.mark.parametrize("name", ["a.idx", "a.npy", "ubyte"])
def test_a_damaged_header_gives_rows_or_a_data_error(tmp_path, name):
    megatron(tmp_path / "a", [[[1, 2], [3]], [[4]]])
    np.save(tmp_path / "a.npy", np.ones((3, 2), "u1"))
    (tmp_path / "ubyte").write_bytes(struct.pack(">2xBB2I", 8, 2, 3, 2) + bytes(6))
    whole, rng, refused = (tmp_path / name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        data = bytearray(whole)
        for at in rng.integers(0, len(data), rng.integers(1, 4)):
            data[at] = rng.choice([0, 1, 48, 57, 127, 255])
        (tmp_path / name).write_bytes(data[: rng.choice([None, None, rng.integers(len(data))])])
        refused += 1
        with contextlib.suppress(DataError):
            assert len(one(tmp_path / name)) <= 6
            refused -= 1
    assert refused > 150
