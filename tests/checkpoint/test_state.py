"""Whatever a program does to its state between two saves comes back."""

import collections
import dataclasses
import pickle
import warnings

import numpy as np
import pytest

from hpcload import CheckpointError, Run, load_checkpoint

pytestmark = pytest.mark.mpi
Pair = collections.namedtuple("Pair", "x n")


@dataclasses.dataclass
class Record:
    x: object
    n: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    n: object


def resumed(world, folder, make, change):
    """Run `change` on one state, and return a fresh one that has been restored from it."""
    with Run(world, folder, state=(state := make()), progress=False):
        change(state)
    with Run(world, folder, state=(state := make()), progress=False):
        return state


def test_the_live_dict_is_read_and_restored(world, folder):
    def change(state):
        for _ in range(10):
            state["params"] = {"w": state["params"]["w"] + 1}

    state = resumed(world, folder, lambda: {"params": {"w": np.zeros(1)}}, change)
    assert state["params"]["w"] == load_checkpoint(folder)["params"]["w"] == 10


@pytest.mark.parametrize("kind", [lambda *pair: pair, Pair, Record, Frozen])
@pytest.mark.parametrize("make", [lambda k: np.array([k]), int], ids=["array", "number"])
def test_records_come_back_whole_and_of_their_type(world, folder, kind, make):
    def entries(k):
        return {"top": kind(make(k), k), "deep": {"a": [kind(make(k), kind(k, k))]}}

    state = resumed(world, folder, lambda: entries(0), lambda state: state.update(entries(7)))
    assert repr(state) == repr(entries(7)) == repr(load_checkpoint(folder))


def test_a_record_of_a_local_class_takes_the_programs_type(world, folder):
    @dataclasses.dataclass(frozen=True)
    class Local:
        n: int

    state = resumed(world, folder, lambda: {"a": Local(0)}, lambda s: s.update(a=Local(7)))
    assert state == {"a": Local(7)} and load_checkpoint(folder) == {"a": {"n": 7}}


@pytest.mark.parametrize("step", [1, 0.5])
def test_a_counter_that_began_as_an_array(world, folder, step):
    def change(state):
        state["top"] = state["top"] + step
        state["deep"]["count"] = state["deep"]["count"] + step

    state = resumed(
        world, folder, lambda: {"top": np.array(0), "deep": {"count": np.array(0)}}, change
    )
    assert state == {"top": step, "deep": {"count": step}}


def test_arrays_that_the_program_adds_grows_and_removes(world, folder):
    def change(state):
        state["a"].update(w=np.ones(3), momentum=np.ones(2), history=[Pair(1, 2)])
        state["later"] = state["a"].pop("gone") + 5

    state = resumed(world, folder, lambda: {"a": {"w": np.zeros(2), "gone": np.zeros(1)}}, change)
    assert (state["a"]["w"].tolist(), state["later"]) == ([1, 1, 1], 5)
    assert state["a"].keys() == {"w", "momentum", "history"} and state["a"]["history"][0].n == 2
    with pytest.raises(CheckpointError, match="only in"):
        Run(world, folder, state={"a": {"w": np.zeros(9)}}).__enter__()


def test_arrays_that_begin_as_one_are_restored_apart(world, folder):
    def make():
        return dict.fromkeys(("params", "best"), {"w": np.zeros(1)})  # noqa: RUF024

    def change(state):
        state.update(params={"w": np.ones(1)}, best={"w": np.full(1, 2.0)})

    assert resumed(world, folder, make, change) == {"params": {"w": 1}, "best": {"w": 2}}


def test_an_object_that_is_added_too_late_is_warned_of(world, folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        state = resumed(world, folder, dict, lambda s: s.update(rng=np.random.default_rng()))
    assert state == {} and "'rng'] is not saved" in str(caught[0].message)


def test_a_nested_object_that_is_added_too_late_is_warned_of(world, folder):
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match="gained an object at 'a/rng'"):
        resumed(world, folder, lambda: {"a": {}}, lambda s: s["a"].update(rng=rng))


def test_a_read_only_array_is_replaced(world, folder):
    def make():
        return {"a": {"w": np.broadcast_to(0.0, 2)}}

    assert resumed(world, folder, make, lambda s: s["a"].update(w=np.ones(2)))["a"]["w"].sum() == 2


def test_state_that_can_no_longer_be_saved_is_told_of_at_the_first_step(world, folder):
    with Run(world, folder, state=(state := {"a": {}})) as run:
        state["a"]["odd"] = object()
        with pytest.warns(RuntimeWarning, match="next save will fail: 'state/a/odd'"):
            run.step()
        state["a"].clear()


def test_a_defaultdict_made_in_mid_run_keeps_its_factory_or_is_named(world, folder):
    def make():
        return {"own": {"first": collections.defaultdict(lambda: 7)}}

    def change(state):
        state["own"]["first"]["a"] += 1
        state["own"]["lists"] = collections.defaultdict(list, a=[np.ones(2)])
        state["own"]["other"] = collections.defaultdict(lambda: 7, a=1)

    resumed(world, folder, make, change)
    own = resumed(world, folder, make, lambda _: None)["own"]
    assert (own["first"]["a"], own["first"]["b"], own["other"]) == (8, 7, {"a": 1})
    assert own["lists"]["a"][0].tolist() == [1, 1] and own["lists"]["b"] == []
    with pytest.raises(KeyError, match="own/other' is a defaultdict whose factory"):
        pickle.loads(pickle.dumps(own["other"]))["b"]
