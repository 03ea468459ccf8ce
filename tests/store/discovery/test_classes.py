"""A split that lacks a class is numbered as the training data beside it."""

import pytest

from hpcload import DataError, Field
from tests.store.discovery.layouts import files, part
from tests.store.sources.reading import describe, one, read


def tree(root, folder, classes):
    files(root, *(f"{folder}/{name}/0.png" for name in classes.split()))
    return root / folder


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("train2017", "val2017"),
        ("train/images", "valid/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_class_folders(tmp_path, train, other):
    tree(tmp_path, train, "ant bee cat")
    folder = tree(tmp_path, other, "bee cat")
    assert read(folder)["label"].tolist() == [1, 2]
    assert describe(folder)[0]["label"].form.categories == ("ant", "bee", "cat")
    assert one(folder / "*/*.png", "label").tolist() == [1, 2]


def test_classes_that_training_lacks(tmp_path):
    tree(tmp_path, "train", "ant cat")
    assert read(tree(tmp_path, "test", "eel fox"))["label"].tolist() == [0, 1]
    folder = tree(tmp_path, "val", "bee cat")
    with pytest.raises(DataError, match=r"'bee', which .*train lacks.*categories="):
        read(folder)
    assert one(folder, "label", categories=["ant", "bee", "cat"]).tolist() == [1, 2]


def test_a_list_is_numbered_as_its_folder(tmp_path):
    tree(tmp_path, "all", "ant bee cat")
    paths = [tmp_path / f"all/{name}/0.png" for name in ("cat", "bee")]
    assert list(read(Field(paths))) == ["image"]
    assert one(paths, "label").tolist() == [2, 1]


@pytest.mark.parametrize(("name", "path"), [("{}.csv", "test.csv"), ("{}-0.parquet", "test-*")])
def test_categories_of_a_table(tmp_path, name, path):
    part(tmp_path / name.format("train"), ["ant", "bee", "cat"])
    part(tmp_path / name.format("test"), ["cat", "bee"])
    assert one(tmp_path / path, categories=True).tolist() == [2, 1]
