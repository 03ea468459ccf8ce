"""A folder or a glob must mean one whole export."""

import pytest

from hpcload import DataError, Field
from tests.store.discovery.layouts import files, parts
from tests.store.sources.reading import one, read


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("t-00-of-02 t-01-of-02", None),
        ("t-1-of-2 t-2-of-2", None),
        ("a/t-0-of-2 b/t-1-of-2", None),
        ("a/t-0-of-1 b/t-0-of-2 b/t-1-of-2", None),
        ("t-00-of-03 t-02-of-03", "only 2 of the 3 shards"),
        ("t-0-of-2", "only 1 of the 2 shards"),
        ("a/t-0-of-2 a/t-1-of-2 b/t-0-of-2", "only 1 of the 2 shards"),
        ("t-0-of-1 t-0-of-2 t-1-of-2", "two exports"),
        ("t-0-of-1-0123456789abcdef t-0-of-1-fedcba9876543210", "two exports"),
        ("latest-0 train-0", None),
        ("data/train-0 data/validation-0", "several splits"),
        ("test/0 train/0", "several splits"),
        ("split=train/0 split=val/0", "several splits"),
        ("test val", "several splits"),
    ],
)
def test_shards_and_splits(tmp_path, names, message):
    names = [f"{name}.parquet" for name in names.split()]
    parts(tmp_path, *names)
    assert len(one([tmp_path / name for name in names], "y")) == len(names)
    for path in tmp_path, tmp_path / "**/*.parquet":
        if message is None:
            assert one(path, "y").tolist() == list(range(len(names)))
        else:
            with pytest.raises(DataError, match=message):
                one(path, "y")


def test_a_glob_may_choose_among_shards(tmp_path):
    parts(tmp_path, *(f"t-{k}-of-3.npy" for k in range(3)))
    assert one(tmp_path / "t-[12]-*").tolist() == [1, 2]


def test_splits_of_arrays_and_images(tmp_path):
    parts(tmp_path, "a/x_train.npy", "a/x_test.npy")
    assert set(read(tmp_path / "a")) == {"x_train", "x_test"}
    files(tmp_path, "b/train/cat/0.png", "b/test1/0.png", "c/train/0.png", "c/test_tube/0.png")
    for path in "a", "a/*", "b", "b/**/*.png":
        with pytest.raises(DataError, match="several splits"):
            one(tmp_path / path)
    assert read(tmp_path / "c")["label"].tolist() == [0, 1]
    assert len(one([tmp_path / "b/train", tmp_path / "b/test1"], "image")) == 2


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_tables_with_a_log(tmp_path, mark, kind):
    parts(tmp_path, "t [1]/data/a.parquet", "t [1]/data/b.parquet")
    files(tmp_path, f"t [1]/{mark}")
    for path in "", "t [1]", "t [1]/data", "t [1]/data/*.parquet":
        with pytest.raises(DataError, match=kind):
            read(tmp_path / path)
    assert read(Field([tmp_path / "t [1]/data/b.parquet"]))["y"].tolist() == [1]


def test_splits_that_show_only_in_the_names_of_samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("plants")
    files(root, "images/Train_0.jpg", "images/Test_0.jpg", "val/train_1.jpg", "val/test_1.jpg")
    for path in "images", "images/*.jpg":
        with pytest.raises(DataError, match="several splits"):
            read(root / path)
    assert len(one(root / "images/Train_*")) == 1
    assert len(one([root / "images/Train_*", root / "images/Test_*"])) == 2
    assert len(one(root / "val")) == 2
