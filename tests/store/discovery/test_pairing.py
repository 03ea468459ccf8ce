"""Parts are paired by number, and samples by stem."""

import numpy as np
import pytest

from hpcload import DataError, Field, Store
from tests.store.discovery.layouts import files, part
from tests.store.sources.reading import read, texts

UUID = "0a1b2c3d-1111-2222-3333-444455556666"


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "name", ["part-{}", "train-{:05}-of-00011", f"part-{{}}-tid-7-{UUID}-{{}}-1-c000.snappy"]
)
def test_parts_are_paired_by_number(tmp_path, name, rows):
    for k in range(11):
        part(tmp_path / f"x-{k}.npy", [k] * rows)
        part(tmp_path / f"y/{name.format(k, 50 - k)}.parquet", [k] * rows)
    whole = read({"y": tmp_path / "y", "x": tmp_path / "x-*.npy"})
    assert whole["x"].tolist() == whole["y"].tolist() == np.arange(11).repeat(rows).tolist()


def test_parquet_folders_keep_pyarrows_order_unless_it_is_in_doubt(tmp_path):
    for k in range(11):
        part(tmp_path / f"x/part-{k}.parquet", [k, k], "x")
        part(tmp_path / f"y/part-{k}.parquet", [k, k])
    whole = read({"x": tmp_path / "x", "y": tmp_path / "y"})
    assert whole["x"].tolist()[::2] == whole["y"].tolist()[::2] == [0, 1, 10, *range(2, 10)]
    labels = part(tmp_path / "y.npy", np.arange(11).repeat(2))
    with pytest.raises(DataError, match=r"part-10 comes before part-2.*Give a glob"):
        read({"x": tmp_path / "x", "y": labels})
    whole = read({"x": tmp_path / "x/*.parquet", "y": labels})
    assert whole["x"].tolist() == whole["y"].tolist()


@pytest.mark.parametrize(
    ("xs", "ys", "message"),
    [
        ({0: 2, 2: 2}, {0: 2, 1: 2}, "no partner for .*x-2.npy.*y-1.npy"),
        ({0: 1, 2: 1}, {1: 1, 3: 1}, "no partner"),
        ({0: 2, 1: 2, 3: 2}, {0: 3, 1: 3}, "no partner"),
        ({0: 3, 1: 2}, {0: 2, 1: 3}, "x-0.npy has 3 rows but .*y-0.npy has 2"),
        ({0: 2, 1: 2, 2: 2}, {0: 3, 1: 3}, None),
        ({0: 2, 2: 2, 4: 2}, {0: 3, 3: 3}, None),
        ({0: 2, 5: 2}, {0: 4}, None),
        ({0: 2, 1: 0, 7: 3}, {0: 2, 1: 0, 7: 3}, None),
    ],
)
def test_parts_that_differ(tmp_path, xs, ys, message):
    lists = {}
    for name, counts in ("x", xs), ("y", ys):
        pieces = np.split(np.arange(sum(counts.values())), np.cumsum([*counts.values()])[:-1])
        paths = [tmp_path / f"{name}-{k}.npy" for k in counts]
        lists[name] = Field(list(map(part, paths, pieces)))
    globs = {"x": tmp_path / "x-*", "y": tmp_path / "y-*"}
    for fields in lists, globs, tmp_path, {"x": tmp_path, "y": tmp_path}:
        if message and fields is not lists:
            with pytest.raises(DataError, match=message):
                read(fields)
        else:
            whole = read(fields)
            assert whole["x"].tolist() == whole["y"].tolist() == list(range(sum(xs.values())))


def test_a_glob_follows_a_list(tmp_path):
    xs = [part(tmp_path / f"x-{k}.npy", [k, k]) for k in (2, 0, 1)]
    for k in range(3):
        part(tmp_path / f"y-{k}.npy", [k, k])
    assert read({"y": tmp_path / "y-*", "x": Field(xs)})["y"].tolist() == [2, 2, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("1 10 2", "1_mask 10_mask 2_mask"),
        ("01 02 10", "1 2 10"),
        ("1 10 2", "1_cat 10_dog 2_eel"),
        ("a ab b", "a_m ab_m b_m"),
        ("img1 img10 img2", "mask001 mask010 mask002"),
        ("u/u_1_leftImg8bit v/v_2_leftImg8bit", "u/u_1_gtFine_ids v/v_2_gtFine_ids"),
        ("cat/7 dog/3", "7 3"),
        ("ant bee", "1 2"),
    ],
)
def test_samples_are_paired_by_stem(tmp_path, images, masks):
    images = [f"x/{name}.jpg" for name in images.split()]
    masks = [f"y/{name}.png" for name in masks.split()]
    files(tmp_path, *images, *masks)
    for order in "xy", "yx":
        whole = read({name: (tmp_path / name, "image") for name in order})
        assert texts(whole["x"]) == images and texts(whole["y"]) == masks


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("1 2 4", "1 3 4"),
        ("ant bee cat", "bee cat dog"),
        ("1 2", "3 4"),
        ("u/a_1 v/b_2", "u/a_1 v/b_3"),
    ],
)
def test_samples_with_no_partner(tmp_path, images, masks):
    files(tmp_path, *(f"x/{k}.jpg" for k in images.split()), *(f"y/{k}.png" for k in masks.split()))
    with pytest.raises(DataError, match=r"no partner.*list the files of both"):
        read({k: (tmp_path / k, "image") for k in "xy"})
    whole = read({k: Field(sorted((tmp_path / k).rglob("*.*"))) for k in "xy"})
    assert texts(whole["y"]) == [f"y/{k}.png" for k in masks.split()]


def test_labels_and_arrays_follow_their_images(tmp_path):
    files(tmp_path, "x/2/a.jpg", "x/10/b.jpg")
    part(tmp_path / "depth/a.npy", [2])
    part(tmp_path / "depth/b.npy", [10])
    whole = read(
        {"image": tmp_path / "x/*/*.jpg", "label": tmp_path / "x", "d": tmp_path / "depth"}
    )
    assert texts(whole["image"]) == ["x/2/a.jpg", "x/10/b.jpg"]
    assert whole["label"].tolist() == [1, 0] and whole["d"].tolist() == [2, 10]


def test_files_beside_an_array_need_its_row_numbers_as_names(tmp_path):
    labels = part(tmp_path / "y.npy", np.arange(11))
    files(tmp_path, *(f"plain/{k}.png" for k in range(11)))
    files(tmp_path, *(f"padded/val_{k + 1:03}.png" for k in range(11)))
    assert texts(read({"x": tmp_path / "padded", "y": labels})["x"])[2] == "padded/val_003.png"
    assert texts(read({"x": tmp_path / "plain/*", "y": labels})["x"])[2] == "plain/2.png"
    with pytest.raises(DataError, match="List the files in the order of its rows"):
        read({"x": tmp_path / "plain", "y": labels})
    assert texts(read({"x": Field([tmp_path / "plain"]), "y": labels})["x"])[2] == "plain/10.png"


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["sharded", "mapped"])
def test_every_rank_pairs_alike(world, folder, placement):
    numbers = [10, 1, 2]
    if world.rank == 0:
        files(folder, *(f"x/{k}.jpg" for k in numbers), *(f"m/{k}_m.png" for k in numbers))
        (folder / "y.csv").write_text("file,y\n" + "".join(f"{k}.jpg,{k}\n" for k in numbers))
        files(folder, "odd/1.png", "odd/2.png", "odd/3.png")
    world.barrier()
    fields = {"x": folder / "x", "m": folder / "m", "y": folder / "y.csv"}
    with pytest.raises(DataError, match="no such file"):
        Store.open(world, fields | {"x": folder / "odd"})
    with Store.open(world, fields, placement=placement) as store:
        rows = store[:]
    assert rows["y"].tolist() == numbers
    assert texts(rows["x"]) == [f"x/{k}.jpg" for k in numbers]
    assert texts(rows["m"]) == [f"m/{k}_m.png" for k in numbers]


@pytest.mark.parametrize(
    ("images", "masks"),
    [("Bee ant cat", "BEE ANT CAT"), ("a_1 a_10 b_1", "a_1_mask a_10_mask b_1")],
)
def test_stems_that_differ_in_case_or_in_some_suffixes(tmp_path, images, masks):
    images = [f"x/{name}.png" for name in images.split()]
    masks = [f"y/{name}.png" for name in masks.split()]
    files(tmp_path, *images, *masks)
    whole = read({"x": tmp_path / "x", "y": tmp_path / "y"})
    assert texts(whole["x"]) == images and texts(whole["y"]) == masks
