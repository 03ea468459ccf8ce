"""Every format gives the rows and the batches of a local copy."""

import json
from urllib.parse import quote

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import hpcload
from hpcload import DataError, Field, Loader, Store
from hpcload.cli.inspect import inspect
from tests.cloud import data

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::UserWarning")]


def compare(world, local, remote, **options):
    with (
        Store.open(world, local, **options) as ours,
        Store.open(world, remote, **options) as theirs,
    ):
        assert ours.fields == theirs.fields
        data.assert_same(ours[:], theirs[:])
        loaders = [
            Loader(world, each, global_batch_size=16, shuffle="blocks") for each in (ours, theirs)
        ]
        for batches in zip(*loaders, strict=True):
            data.assert_same(*batches)
        assert loaders[0].state_dict() == loaders[1].state_dict()


def test_every_format(world, folder, server):
    if world.rank == 0:
        data.write_all(folder)
    root = server.upload(folder, "all")
    specs = data.SPECS if root.startswith("s3") else data.NAMED
    for name, spec in specs.items():
        placement = "sharded" if world.num_nodes > 1 else "replicated"
        if name not in data.IN_MEMORY_ONLY and root.startswith("s3") == (world.num_nodes == 1):
            placement = "mapped"
        compare(world, spec(f"{folder}/"), spec(root), placement=placement)


def test_views_map_and_a_stream(world, folder, s3, monkeypatch):
    monkeypatch.setattr("hpcload.store.formats.streams.SMALL_BYTES", 100)
    if world.rank == 0:
        data._write_tables(folder)
    root = s3.upload(folder, "all")
    stream = Store.open(world, root + "a.jsonl.gz")
    assert stream.placement == "streamed"
    made = stream.map(lambda rows: {"ids": rows["ids"], "y": rows["y"]}, to=folder / "made")
    remote = Store.open(world, s3.upload(folder / "made"))
    np.testing.assert_array_equal(stream[:]["y"], data.Y)

    def views(store):
        yield store.packed("ids", 16)
        yield store.windows({"y": ("y", [0, 2])})
        yield hpcload.mix(dict(zip("ab", store.split([0.5, 0.5]), strict=True)), {"a": 1, "b": 3})

    for ours, theirs in zip(views(made), views(remote), strict=True):
        for batches in zip(
            Loader(world, ours, global_batch_size=8),
            Loader(world, theirs, global_batch_size=8),
            strict=True,
        ):
            data.assert_same(*batches)


def test_a_field_of_objects_beside_a_local_one(world, folder, s3):
    if world.rank == 0:
        np.save(folder / "x.npy", data.X)
        np.save(folder / "y.npy", data.Y)
    local = {"x": folder / "x.npy", "y": folder / "y.npy"}
    url = s3.upload(folder / "x.npy")
    compare(world, local, local | {"x": url}, placement="mapped")
    assert inspect(url, None)[1:-1] == inspect(str(folder / "x.npy"), None)[1:-1]


def test_hdf5_in_other_files_is_refused(world, folder, s3):
    if world.rank == 0:
        with h5py.File(folder / "a.h5", "w") as file:
            file["own"] = data.Y
            file["linked"] = h5py.ExternalLink("b.h5", "own")
            file["soft"] = h5py.SoftLink("linked")
    url = s3.upload(folder / "a.h5")
    for key in "linked", "soft":
        with pytest.raises(DataError, match="lies in other files"):
            Store.open(world, Field(url, key))
    np.testing.assert_array_equal(Store.open(world, Field(url, "own")).column("own"), data.Y)


def test_an_address_spells_names_in_its_own_way(world, folder, http):
    classes = ["a b", "a+b", "é"]
    images = [f"{name}/5%.jpg" for name in classes]
    tables = ["city=New%20York/a.parquet", "city=Rome/a.parquet"]
    if world.rank == 0:
        for name in images + tables:
            (folder / name).parent.mkdir()
            pq.write_table(data.table(), folder / name)
        for name in images:
            (folder / name).write_bytes(name.encode())
        lines = [f"{name},{k}" for k, name in enumerate(reversed(images))]
        (folder / "a.csv").write_text("\n".join(["file,y", *lines]))
        zarr.create_group(folder / "a.zarr").create_array("a%20b", data=data.X)
    root = http.upload(folder, "all")

    def fields(spell):
        paths = list(map(spell, images))
        yield {"path": Field(paths), "label": Field(paths, categories=classes)}
        yield {"image": Field(paths), "y": (spell("a.csv"), "y")}
        yield Field(list(map(spell, tables)))
        yield Field(spell("a.zarr"), "a%20b")

    for specs in zip(fields(folder.joinpath), fields(lambda x: root + quote(x)), strict=True):
        compare(world, *specs)
    with pytest.raises(DataError, match="would shift the others"):
        Store.open(world, {"label": Field([root + quote(name) for name in images])})


def test_nested_chunks_that_begin_late(world, folder, http):
    if world.rank == 0:
        encoding = {"name": "v2", "separator": "/"}
        array = zarr.create_array(
            folder,
            shape=(20, 2),
            dtype="i4",
            chunks=(1, 2),
            zarr_format=2,
            chunk_key_encoding=encoding,
        )
        array[18:] = 1
        metadata = json.loads((folder / ".zarray").read_text())
        del metadata["dimension_separator"]
        (folder / ".zarray").write_text(json.dumps(metadata))
    store = Store.open(world, http.upload(folder, "a.zarr"), placement="mapped")
    assert store[:]["data"].sum() == 4


def test_classes_are_numbered_as_in_training(world, server):
    server.put("train.csv", b"n,kind\n1,a\n2,b\n3,c\n")
    url = server.put("val.csv", b"n,kind\n1,a\n3,c\n")
    server.inject(403, times=None, match="list-type")
    store = Store.open(world, Field(url, "kind", categories=True))
    assert store.column("kind").tolist() == [0, 2]
