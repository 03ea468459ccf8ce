"""One code for each category, through map and mix."""

import numpy as np
import pytest

from hpcload import ArgumentError, Field, Loader, Store, mix

pytestmark = pytest.mark.mpi
LABELS = {"a": ["cat", "dog"] * 20, "b": ["dog", "fox"] * 20}
EVEN = {"a": 1, "b": 1}


@pytest.fixture
def sources(world, folder):
    if world.rank == 0:
        for name, labels in LABELS.items():
            lines = [f"{k},{label}" for k, label in enumerate(labels)]
            (folder / f"{name}.csv").write_text("\n".join(["x,y", *lines]))
    world.barrier()
    paths = {name: folder / f"{name}.csv" for name in LABELS}
    return {
        name: Store.open(world, {"x": (path, "x"), "y": Field(path, "y", categories=True)})
        for name, path in paths.items()
    }


def mapped(sources, function):
    return {name: store.map(function) for name, store in sources.items()}


@pytest.mark.parametrize(
    "function",
    [None, dict, lambda rows: {"x": rows["x"] * 2, "y": rows["y"].astype("i2")[:, None]}],
)
def test_a_name_has_one_code(world, sources, function):
    mixture = mix(mapped(sources, function) if function else sources, EVEN)
    names = np.array(mixture.fields["y"].categories)
    assert names.tolist() == ["cat", "dog", "fox"] and mixture.fields["x"].categories is None
    assert names[mixture.column("y").ravel()].tolist() == LABELS["a"] + LABELS["b"]
    for batch in Loader(world, mixture, global_batch_size=16):
        assert set(names[batch["y"].ravel()[batch["source"] == 1]]) <= {"dog", "fox"}
    turned = mix(dict(reversed(sources.items())), EVEN)
    assert turned.fields["y"].categories == ("cat", "dog", "fox")


def test_map_keeps_the_names_only_of_codes_that_it_has_not_changed(sources):
    def change(rows):
        label = rows["y"].copy()
        rows["y"] += 1
        return {"label": label, "y": rows["y"]}

    fields = sources["a"].map(change).fields
    assert fields["label"].categories == ("cat", "dog") and fields["y"].categories is None


@pytest.mark.parametrize("make", [lambda y: np.eye(3)[y], lambda y: y + 1, lambda y: y == 1])
def test_what_map_computes_from_clashing_codes_is_refused(sources, make):
    with pytest.raises(ArgumentError, match=r"'dog' has two values.*categories="):
        mix(mapped(sources, lambda rows: {"target": make(rows["y"])}), EVEN)


def test_a_renumbering_by_name_is_taken_as_it_is(sources):
    def renumbered(store):
        table = np.array([["cat", "dog", "fox"].index(n) for n in store.fields["y"].categories])
        return store.map(lambda rows: {"y": table[rows["y"]]})

    mixture = mix({name: renumbered(store) for name, store in sources.items()}, EVEN)
    assert mixture.column("y").tolist() == [0, 1] * 20 + [1, 2] * 20


def test_codes_beside_bare_numbers_are_refused(sources, spread):
    bare = spread({"x": sources["a"].column("x"), "y": np.zeros(40, np.int64)})
    with pytest.raises(ArgumentError, match="bare numbers in 'b'"):
        mix({"a": sources["a"], "b": bare}, EVEN)
