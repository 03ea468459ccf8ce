import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcload import ArgumentError, ArgumentTypeError, Loader, Ragged, Store, mix
from hpcload.loader.orders.mixture.mixer import Interleaving

STORED = Path(__file__).parents[2] / "stored/loader-states-2.json"
WEIGHTS = {"a": 0.7, "b": 0.3}


@given(st.lists(st.floats(1e-6, 1), min_size=2, max_size=30), st.sampled_from([0, 10**12]))
@example([1, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89], 0)
def test_any_stretch_holds_each_source_near_its_share(weights, first):
    shares = np.array(weights) / sum(weights)
    interleaving = Interleaving(shares.tolist())
    sources, counts = interleaving.locate(first + np.arange(3000))
    had = (sources[:, None] == np.arange(len(shares))).cumsum(0)
    ahead = had - np.arange(1, 3001)[:, None] * shares
    assert np.ptp(np.vstack([0 * shares, ahead]), 0).max() <= (1.01 if len(shares) == 2 else 3.4)
    before = interleaving.counts(first)
    assert (counts == before[sources] + had[np.arange(3000), sources] - 1).all()
    assert (interleaving.counts(first + 3000) == before + had[-1]).all()


def test_thousands_of_sources_and_tiny_weights():
    shares = np.r_[1e-6, 0, np.random.default_rng(0).dirichlet(np.ones(3000)) * (1 - 1e-6)]
    counts = Interleaving(shares.tolist()).counts(10**9)
    assert abs(counts - shares * 1e9).max() < 1.7 and counts.sum() == 10**9 and not counts[1]


def sources(world, **options):
    """`y` is 0 to 49 in one, and 100 to 112 in the other."""
    ranges = {"a": np.arange(50), "b": np.arange(100, 113)}
    mine = {name: np.array_split(y, world.size)[world.rank] for name, y in ranges.items()}
    return {name: Store.from_arrays(world, {"y": y}, **options) for name, y in mine.items()}


def flat(loader, steps=None):
    return [y for batch in itertools.islice(loader, steps) for y in batch["y"].tolist()]


def check_passes(ys):
    for rows in range(50), range(100, 113):
        own = [y for y in ys if y in rows]
        passes = [own[k : k + len(rows)] for k in range(0, len(own), len(rows))]
        assert all(len(set(each)) == len(each) for each in passes) and passes[0] != passes[1]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": "blocks"}])
def test_a_source_repeats_nothing_until_it_is_used_up(alone, options):
    loader = Loader(alone, mix(sources(alone), WEIGHTS, samples=30), batch_size=8, **options)
    ys = [y for _ in loader.epochs(9) for y in flat(loader)]
    check_passes(ys)
    assert len(ys) == 9 * (24 if "drop_last" in options else 30)
    from_b = sum(y >= 100 for y in ys)
    assert loader.stats().passes == {"a": (len(ys) - from_b) / 50, "b": from_b / 13}


def test_unshuffled_sources_go_in_order_and_name_themselves(alone):
    mixture = mix(sources(alone), {"b": 1, "a": 1})
    loader = Loader(alone, mixture, batch_size=30, shuffle=False)
    batch = next(iter(loader))
    assert batch["y"][::2].tolist() == [*range(15)] and len(loader) == 3
    assert batch["y"][1::2].tolist() == [*range(100, 113), 100, 101]
    assert (batch["source"] == (batch["y"] >= 100)).all()
    assert (mixture[loader.indices]["y"] == batch["y"]).all()
    assert mixture.fields["source"].categories == ("a", "b")


def test_new_weights_go_on_from_each_sources_place(alone):
    stores, ys, state = sources(alone), [], None
    for weights in WEIGHTS, {"a": 1, "b": 9}, {"a": 1, "b": 0}, WEIGHTS:
        loader = Loader(alone, mix(stores, weights, samples=75), batch_size=10)
        if state:
            loader.load_state_dict(state)
        batches = (batch for _ in loader.epochs(9) for batch in loader)
        new = flat(batches, 6)
        state = json.loads(json.dumps(loader.state_dict()))
        assert (
            abs(sum(y >= 100 for y in new) - len(new) * weights["b"] / sum(weights.values())) <= 1
        )
        ys += new
    check_passes(ys)


def test_repeats_get_other_random_numbers(alone):
    mixture = mix(sources(alone), {"a": 0, "b": 1})
    loader = Loader(alone, mixture, batch_size=63, transform=lambda _, rng: rng.random())
    assert len(set(loader.peek().tolist())) == 63


def test_ragged_sources_have_costs(alone):
    rows = {"a": Ragged(np.zeros(3), [0, 1, 3]), "b": Ragged(np.ones(9), [0, 4, 9])}
    mixture = mix(
        {k: Store.from_arrays(alone, {"r": r}) for k, r in rows.items()}, {"a": 1, "b": 1}
    )
    batch = Loader(alone, mixture, batch_size=4, cost="r", micro_batch_cost=9).peek()
    assert batch["r"].lengths.tolist() == [5, 4, 2, 1] and batch["r"].values.sum() == 9


def test_what_is_refused(alone):
    stores = sources(alone)
    mixture, other = mix(stores, WEIGHTS), Store.from_arrays(alone, {"y": np.ones(3)})
    for call, text in [
        (lambda: mixture.subset([0]), "comes last"),
        (lambda: mixture.map(dict), "comes last"),
        (lambda: mixture.split([1]), "comes last"),
        (lambda: mixture.packed("y", 2, method="concat"), "comes last"),
        (lambda: mixture.windows({"w": ("y", [0])}), "comes last"),
        (lambda: mix({"m": mixture}, {"m": 1}), "comes last"),
        (lambda: Loader(alone, mixture, batch_size=1, weights=np.ones(63)), "weights= cannot"),
        (lambda: Loader(alone, mixture, batch_size=1, sampler=[0]), "sampler= cannot"),
        (lambda: Loader(alone, mixture, batch_size=1, shuffle="local"), "local"),
        (lambda: mix(stores, {"a": 1}), "only one has 'b'"),
        (lambda: mix(stores, {"a": 0, "b": 0}), "all 0"),
        (lambda: mix(stores, {"a": 1, "b": -1}), "weight of 'b'"),
        (lambda: mix(stores | {"b": other}, WEIGHTS), "same fields"),
        (lambda: mix(stores | {"b": stores["b"].subset([])}, WEIGHTS), "is empty"),
        (lambda: mix({"a": [1]}, {"a": 1}), "stores by name"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError), match=text):
            call()


@pytest.mark.mpi
def test_one_rank_resumes_on_several(world, alone, joined):
    reference = Loader(alone, mix(sources(alone), WEIGHTS), global_batch_size=10)
    flat(reference)
    batches = iter(reference)
    flat(batches, 3)
    stores = sources(world, placement="sharded")
    loader = Loader(world, mix(stores, WEIGHTS), global_batch_size=10)
    loader.load_state_dict(reference.state_dict())
    wanted = [sorted(batch["y"].tolist()) for batch in [*batches, *reference]]
    assert [sorted(step) for step in joined([*loader, *loader])] == wanted
    assert loader.state_dict() == reference.state_dict()
    for store in stores.values():
        store.close()


@pytest.mark.mpi
def test_packed_sources_with_empty_shares(world, alone, joined):
    def loader(world):
        docs = Store.from_dataset(
            world, [{"y": np.arange(k)} for k in range(9)], placement="sharded"
        )
        packed = {"a": docs.packed("y", 5), "b": docs.packed("y", 5, method="concat")}
        return Loader(world, mix(packed, WEIGHTS), global_batch_size=1, workers=2)

    assert joined(loader(world)) == [batch["y"].tolist() for batch in loader(alone)]


def stored_loaders(world):
    """What tests/stored/loader-states-2.json was made from, three steps into the second epoch."""
    lengths = np.arange(40) * 7 % 11
    docs = Store.from_arrays(
        world, {"y": Ragged(np.arange(lengths.sum()), np.r_[0, lengths.cumsum()])}
    )
    packed = {"a": docs.packed("y", 8, separator=-1), "b": docs.packed("y", 8, method="concat")}
    rows = sources(world)["a"]
    return {
        "mixture": Loader(world, mix(packed, WEIGHTS), batch_size=4, seed=7),
        "weights": Loader(world, rows, batch_size=4, seed=7, weights=np.arange(50)),
        "windows": Loader(
            world, rows.windows({"y": ("y", [-1, 2])}, stride=2), batch_size=4, seed=7
        ),
    }


def test_stored_states_resume(alone):
    stored = json.loads(STORED.read_text())
    for name, loader in stored_loaders(alone).items():
        loader.load_state_dict(stored[name]["state"])
        assert flat(loader, 2) == stored[name]["next"]
