"""What a folder holds beside its data either describes that, or is an error."""

import pytest

from hpcload import DataError
from tests.store.discovery.layouts import files, parts
from tests.store.sources.reading import one, read, texts
from tests.store.sources.test_sample_files import shard


def write(root, names):
    for name in names.split():
        (parts if name.endswith((".npy", ".parquet", ".csv")) else files)(root, name)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("part-0.parquet part-1.csv", "also 'part-1.csv'"),
        ("old.csv new.parquet", "also 'old.csv'"),
        ("part-0.parquet part-1.avro", "also 'part-1.avro'"),
        ("a.parquet b.npy", "also 'b.npy'"),
        ("x.npy loss.png map.png", "also 'x.npy'"),
        ("1.npy 2.npy 1.png 2.png", "also '1.png'"),
        ("1.jpg 2.jpg 3.gif", "also '3.gif'"),
        ("1.wav 2.wav 3.flac", "also '3.flac'"),
        ("cat/1.jpg 2.jpg", "'2.jpg' in none"),
        ("part-0.parquet _temporary/0/part-1.parquet", "has not finished"),
    ],
)
def test_files_that_could_be_samples(tmp_path, names, message):
    write(tmp_path, names)
    with pytest.raises(DataError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "key", "rows"),
    [
        ("0.parquet 1.parquet metadata.csv plot.png info.json model.pt _SUCCESS", "y", 2),
        ("x-0.npy x-1.npy notes.csv", "x", 2),
        ("1.jpg 2.jpg 3.jpg 1.xml 2.xml metadata.parquet train.csv", "image", 3),
        ("cat/1.jpg cat/2.jpg cat.tar", "image", 2),
        ("1.wav 2.wav metadata.csv", "bytes", 2),
    ],
)
def test_files_that_describe_the_data(tmp_path, names, key, rows):
    write(tmp_path, names)
    assert len(read(tmp_path)[key]) == rows


def test_a_table_beside_each_tar(tmp_path):
    for k in range(2):
        shard(tmp_path / f"{k}.tar", {f"{k}.txt": b"t"})
        write(tmp_path, f"{k}.parquet {k}_stats.json")
    assert texts(read(tmp_path)["txt"]) == ["t", "t"]


def test_a_glob_says_which_are_meant(tmp_path):
    write(tmp_path, "a/1.wav b/2.wav b/3.flac loose.wav")
    assert texts(one(tmp_path / "*/*.wav")) == ["a/1.wav", "b/2.wav"]
    assert one(tmp_path / "*/*", "label").tolist() == [0, 1, 1]
