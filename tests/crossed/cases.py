"""Draw a case from a seed: files, views, a loader's options, and what they must give."""

import dataclasses
import random as randoms
from typing import Any

import numpy as np
import pytest

import hpcload
from hpcload import Store
from tests.crossed import files, grids, reference
from tests.crossed.reference import RefusedError, Table

EPOCHS = 3


def rarely(random):
    """Whether to try a combination that is refused."""
    return random.random() < 0.08


@dataclasses.dataclass
class Source:
    rows: dict = dataclasses.field(repr=False)
    formats: Any  # "arrays", "dataset", "xarray", "patches", or the name of each field's writer
    fields: dict = dataclasses.field(repr=False)
    mappable: bool
    views: list = dataclasses.field(default_factory=list)  # (method, arguments, options, part)
    cache_dir: Any = None

    @property
    def has_files(self):
        return isinstance(self.formats, dict)

    def open(self, world, stack, options):
        n = len(self.rows["id"])
        if self.formats == "arrays":  # the first rank brings no rows
            at = np.array_split(range(n), max(world.size - 1, 1))[world.rank - 1]
            mine = reference.take(
                reference.whole(self.rows), at if world.rank or world.size == 1 else []
            )
            return stack.enter_context(Store.from_arrays(world, mine, **options))
        if self.formats == "dataset":
            samples = [{name: rows[k] for name, rows in self.rows.items()} for k in range(n)]
            return stack.enter_context(Store.from_dataset(world, samples, **options))
        if self.formats in (*grids.OPENERS,):
            opener = grids.OPENERS[self.formats]
            return stack.enter_context(opener(world, self.rows, **self.fields, **options))
        return stack.enter_context(
            Store.open(world, self.fields, cache_dir=self.cache_dir, **options)
        )

    def placement(self, random):
        kinds = ["replicated", "sharded", "sharded", *["mapped"] * 3 * self.mappable]
        placement = random.choice(kinds)
        compression = None if placement == "mapped" else random.choice([None, None, "lz4", "zstd"])
        cache = random.choice([0, 300, 20_000])
        return {"placement": placement, "compression": compression, "cache_bytes": cache}


def view(stack, store, method, arguments, options, part):
    made = getattr(store, method)(*arguments, **options)
    return stack.enter_context(made if part is None else made[part])


@dataclasses.dataclass
class Case:
    seed: int
    sources: list = dataclasses.field(default_factory=list)
    mixture: dict | None = None
    options: dict | None = None
    refusal: str | None = None
    table: Table | None = dataclasses.field(default=None, repr=False)
    epochs: list | None = dataclasses.field(default=None, repr=False)  # the orders on one rank
    fragile: str | None = None  # the field whose transform fails on some rows
    bad: frozenset = frozenset()  # those rows

    def store(self, world, stack, random, shards):
        stores = {}
        for k, source in enumerate(self.sources):
            store = source.open(world, stack, {"shards": shards, **source.placement(random)})
            for step in source.views:
                store = view(stack, store, *step)
            stores[str(k)] = store
        return hpcload.mix(stores, **self.mixture) if self.mixture else store


def same(found, due):
    assert found.keys() == due.keys()
    for name, rows in due.items():
        if isinstance(rows, list):
            assert isinstance(found[name], hpcload.Ragged), name
            assert [row.tolist() for row in found[name]] == [row.tolist() for row in rows], name
        else:
            np.testing.assert_array_equal(found[name], rows, name, strict=True)


def _source(random, stem, names, dtype, grid):
    n = random.choice([random.randint(2, 6), *(random.randint(20, 150) for _ in range(5))])
    rng = np.random.default_rng(random.getrandbits(32))
    lengths = rng.integers(0, 30, n) * (rng.random(n) < 0.9)
    lengths[:2] = 3, 1  # a data set's field is ragged only if its lengths differ
    rows = {
        "id": np.arange(n),
        "time": np.cumsum(rng.choice([1, 2, 5], n, p=[0.5, 0.42, 0.08])),
        "group": np.cumsum(rng.random(n) < 0.1) % 7,
        "x": rng.integers(0, 99, (n, 33)).astype(np.float32) / 4,  # wide enough to be compressed
        "doc": [rng.integers(97, 123, length).astype(dtype) for length in lengths],
    }
    rows["labels"] = [reference.labels_of(doc) for doc in rows["doc"]]
    rows = {name: rows[name] for name in names}
    if grid:
        rows, layout = grids.drawn(grid, random, rows)
        return Source(rows, grid, layout, True)
    if random.random() < 0.15:
        return Source(rows, random.choice(["arrays", "dataset"]), {}, False)
    on_disk, writers = random.random() < 0.8, {}
    for name in rows:
        able = [w for w in files.writers(rows[name]) if not (on_disk and w in files.UNMAPPABLE)]
        writers[name] = random.choice(able)
    fields = {
        k: files.write(random, stem.with_name(f"{stem.name}-{k}"), w, rows[k])
        for k, w in writers.items()
    }
    mappable = not {*writers.values()} & {*files.UNMAPPABLE}
    return Source(rows, {name: w.__name__ for name, w in writers.items()}, fields, mappable)


def unchanged(rows):
    return rows


def twice(rows):
    made = {}
    for name, each in rows.items():
        if isinstance(each, hpcload.Ragged):
            lengths = np.diff(each.offsets).repeat(2)
            values = np.concatenate([row for row in each for _ in range(2)])
            made[name] = hpcload.Ragged(values, np.cumsum([0, *lengths]))
        else:
            made[name] = each.repeat(2, axis=0)
    return made


def _is_bad(row):
    return int(np.sum(row)) % 5 == 0


def fail_on_some(row, rng):
    if _is_bad(row):
        raise ValueError("a bad sample")
    return row


class _Views:
    """Takes views of a store and of its table alike. A mixture's sources share `alike`'s seed."""

    def __init__(self, stack, store, source, random, alike, stem):
        self.stem = stem
        self.rows_overlap = False
        self.stack, self.store, self.source = stack, store, source
        self.random, self.alike, self.table = random, alike, reference.whole(source.rows)

    def take(self, method, /, *arguments, part=None, **options):
        self.source.views.append(step := (method, arguments, options, part))
        self.store = view(self.stack, self.store, *step)

    def subset(self):
        random, n = self.random, self.table.n
        start, step = random.randint(0, n // 3), random.choice([1, 1, 2, 3, -1])
        which = random.choice([
            slice(start, n - start // 2, step) if step > 0 else slice(None, start, step),
            np.array([random.random() < 0.85 for _ in range(n)], bool),
            np.array(random.choices(range(n), k=n), int),
        ])  # fmt: skip
        self.rows_overlap |= len(set(np.arange(n)[which])) < len(np.arange(n)[which])
        self.take("subset", which)
        self.table = reference.subset(self.table, which)

    def split(self):
        n, fractions = self.table.n, [0.75, 0.25]
        groups = np.arange(n) // 8 if n >= 64 and self.alike.random() < 0.5 else None
        if groups is None and self.rows_overlap:  # tests of `split` check what it does by default
            groups = np.arange(n)
        options = {"seed": self.random.getrandbits(16), "groups": groups}
        parts = [part.indices for part in self.store.split(fractions, **options)]
        reference.check_split(self.table, parts, fractions, groups)
        self.take("split", fractions, part=(part := self.random.choice([0, 0, 1])), **options)
        table = reference.subset(self.table, parts[part])
        self.table = table._replace(series=None) if groups is None else table

    def windows(self):
        alike, table, fields = self.alike, self.table, {}
        for name in table.fields:
            several = name not in (*table.ragged, "time", "group") and alike.random() < 0.6
            fields[name] = name, alike.sample(range(-2, 3), 2) if several else alike.randint(-1, 1)
        if "labels" in fields:
            fields["labels"] = "labels", fields["doc"][1]
        fields["next"] = alike.choice([*table.fields]), 1
        time, within = (
            k
            if np.shape(table.fields.get(k, 0))[1:] == ()
            and k in table.fields
            and alike.random() < 0.4
            else None
            for k in ("time", "group")
        )
        options = {
            "time": time,
            "step": time and 2,
            "within": within,
            "stride": alike.randint(1, 2),
        }
        self.source.views.append(("windows", (fields,), options, None))  # it may be refused
        self.table = reference.windows(table, fields, **options)
        self.store = self.store.windows(fields, **options)
        self.rows_overlap = True

    def packed(self):
        alike, table = self.alike, self.table
        name = alike.choice([k for k in ("doc", "doc", "doc", "x", "id") if k in table.fields])
        rows, length = table.fields[name], alike.randint(8, 48)
        if name not in table.ragged and rows.ndim > 2:
            return
        flat = name not in table.ragged and rows.ndim == 1
        separator = None if flat else alike.choice([None, 3])
        dtype, pad = self.store.fields[name].dtype, alike.randrange(2)
        options = {"separator": separator, "pad": pad}
        names = name
        if name == "doc" and "labels" in table.ragged:
            names = ["doc", "labels"]
            options["pad"] = {"doc": pad, "labels": reference.LABEL_PAD}
            if separator is not None:
                options["separator"] = {"doc": separator, "labels": reference.labels_of(separator)}
        if flat or alike.random() < 0.5:
            length, overlap = length // (6 if flat else 1), alike.randrange(2)
            overlap = min(overlap, length - 1)
            options |= {"method": "concat", "overlap": overlap}
            if flat and table.series is None:
                self.source.views.append(("packed", (name, length), options, None))
                raise RefusedError("random split has shuffled the tokens")
            self.take("packed", names, length, **options)
            pieces = reference.concatenated(table, name, length, overlap, separator)
        else:
            self.take("packed", names, length, **options)
            pieces = reference.best_fit(table, name, length, separator, self.store[:])
        self.table = reference.packed(pieces, name, dtype, length, pad)
        if names != name:
            self.table = reference.with_labels(self.table)

    def map(self):
        random = self.random
        if not self.table.n:
            return
        function = random.choice([unchanged, twice])
        placement = random.choice(["replicated", "sharded", "mapped"])
        options = {"placement": placement, "batch_size": random.choice([5, 1024])}
        if placement == "mapped" or random.random() < 0.5:
            options["to"] = f"{self.stem}-map-{len(self.source.views)}"
        self.take("map", function, **options)
        if "to" in options:  # a new folder, which the first job writes and the second reuses
            options = options | {"to": f"{options['to']}-by-jobs"}
            self.source.views[-1] = "map", (function,), options, None
        rows = np.arange(self.table.n).repeat(2 if function is twice else 1)
        self.table = reference.whole(reference.take(self.table, rows))


def _options(random, table, is_mixture):
    rng = np.random.default_rng(random.getrandbits(32))
    shuffles = [
        False,
        True,
        True,
        "blocks",
        "blocks",
        *["local"] * (not is_mixture or rarely(random)),
    ]
    shuffle = random.choice(shuffles)
    weighted = random.random() < 0.4 and ((shuffle is True and not is_mixture) or rarely(random))
    costed = random.random() < 0.3 and (shuffle != "local" or rarely(random))
    return {
        "shuffle": shuffle,
        "seed": random.getrandbits(64),
        "weights": rng.integers(0, 4, table.n) if weighted else None,
        "cost": random.choice([rng.integers(0, 30, table.n), *table.ragged]) if costed else None,
        "micro_batch_cost": random.choice([None, 40]) if costed else None,
        "micro_batch_size": random.choice([None, None, None, 3]),
        "pad": random.random() < 0.3 and (not (costed or table.ragged) or rarely(random)),
        "drop_last": random.random() < 0.3,
    }


def _draw(case, random, world, stack, folder):
    names = [
        "id",
        *(name for name in ("time", "group", "x", "doc", "doc") if random.random() < 0.6),
    ]
    if "doc" in names and random.random() < 0.5:
        names.append("labels")
    kinds = random.choices(
        ["subset", "split", "windows", "packed", "map"], [3, 2, 3, 3, 2], k=random.randrange(4)
    )
    dtype, alike, stores, tables = random.choice(["u1", "i4"]), random.random(), {}, []
    grid = {0: "xarray", 1: "patches"}.get(case.seed // 10 % 6)
    for k in range(random.choice([1, 1, 1, 1, 2, 3])):
        stem = folder / f"{case.seed}-{k}"
        source = _source(random, stem, names, dtype, grid)
        case.sources.append(source)
        if not source.mappable:
            with pytest.raises(hpcload.ArgumentError, match="cannot be mapped"):
                source.open(world, stack, {"placement": "mapped"})
        store = source.open(world, stack, source.placement(random))
        views = _Views(stack, store, source, random, None, stem)
        for step, kind in enumerate(kinds):
            views.alike = randoms.Random(alike + step)
            getattr(views, kind)()
        same(views.store[:], views.table.fields)
        stores[str(k)] = views.store
        tables.append(views.table)
    store, case.table = views.store, views.table
    if len(tables) > 1 and any(table.n for table in tables):
        weights = {k: random.choice([0.1, 1, 3]) * bool(len(each)) for k, each in stores.items()}
        case.mixture = {"weights": weights, "samples": random.choice([None, random.randint(1, 99)])}
        store, case.table = hpcload.mix(stores, **case.mixture), reference.mixed(tables)
        with pytest.raises(hpcload.ArgumentError, match="mixture comes last"):
            store.subset([0])
    case.options = _options(random, case.table, bool(case.mixture))
    reference.check_options(case.table, case.options, bool(case.mixture))
    fixed = [name for name in case.table.fields if name not in case.table.ragged]
    if fixed and random.random() < 0.25:
        case.fragile = fixed[0]
        rows = enumerate(case.table.fields[case.fragile])
        case.bad = frozenset(k for k, row in rows if _is_bad(row))
    return store


def _unbroken(case, world, store):
    """Return the order of each epoch on one rank, having checked what the manual says of it."""
    options = {key: case.options[key] for key in ("shuffle", "seed", "weights")}
    loader = hpcload.Loader(world, store, batch_size=10_000, workers=0, **options)
    epochs = [np.int64([k for _ in loader for k in loader.indices]) for _ in loader.epochs(EPOCHS)]
    drawn, n = np.concatenate(epochs), (case.mixture or {}).get("samples") or case.table.n
    assert [len(order) for order in epochs] == [n] * EPOCHS
    if case.mixture:
        weights = [*case.mixture["weights"].values()]
        reference.check_mixture(drawn, case.table.fields["source"], weights, options["shuffle"])
    elif options["weights"] is not None:
        assert options["weights"][drawn].all()
    else:
        reference.check_passes(drawn, n, options["shuffle"])
    return epochs


def draw(case, world, stack, folder):
    """Fill in a case, on a world of one rank."""
    try:
        store = _draw(case, randoms.Random(case.seed), world, stack, folder)
    except RefusedError as refusal:
        case.refusal = str(refusal)
    else:
        case.epochs = _unbroken(case, world, store)
