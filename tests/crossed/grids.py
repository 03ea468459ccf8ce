"""Lay a table's rows out as an ensemble for xarray, or as patches of longer arrays."""

import numpy as np

from hpcload import Store

RAGGED = "doc", "labels"


def drawn(kind, random, rows):
    """Return the rows that a store of this kind will have, and the options of its opener."""
    members = random.randint(1, min(len(rows["id"]), 4))
    steps = len(rows["id"]) // members
    rows = {name: each[: members * steps] for name, each in rows.items() if name not in RAGGED}
    if kind == "xarray":
        rows["member"] = np.arange(members).repeat(steps)
        rows["mask"] = np.tile(np.float32([1, 0, 2]), (members * steps, 1))
    else:
        starts = np.tile(np.arange(steps), members)
        rows = {name: each[..., None] for name, each in rows.items()}
        rows["origin"] = np.column_stack([np.arange(members).repeat(steps), starts])
    chunks = random.choice([None, (random.randint(1, 3), random.randint(1, 9))])
    return rows, {"members": members, "chunks": chunks}


def _ensemble(world, rows, members, chunks, **options):
    import xarray

    dataset = xarray.Dataset({"mask": ("channel", rows["mask"][0])})
    for name in rows.keys() - {"mask", "member"}:
        values = rows[name].reshape(members, -1, *rows[name].shape[1:])
        dataset[name] = ("member", "step", "value")[: values.ndim], values
    dataset = dataset.transpose("step", ..., "member")
    if chunks:
        dataset = dataset.chunk(member=chunks[0], step=chunks[1])
    return Store.from_xarray(world, dataset, along=("member", "step"), **options)


def _patches(world, rows, members, chunks, **options):
    import dask.array

    arrays = {}
    for name in rows.keys() - {"origin"}:
        arrays[name] = [each[..., 0].T for each in np.split(rows[name], members)]
        if chunks:
            arrays[name] = [dask.array.from_array(each, 4 * chunks[1]) for each in arrays[name]]
    return Store.from_patches(world, arrays, (1,), **options)


OPENERS = {"xarray": _ensemble, "patches": _patches}
