"""Whatever a program does to its state between two saves comes back."""

import collections
import dataclasses
import enum
import pathlib
import random
import types

import ml_dtypes
import numpy as np
import pytest

from hpcload import CheckpointError, Run, load_checkpoint

pytestmark = pytest.mark.mpi
DTYPES = "complex128", "longdouble", "uint16", "uint64", "m8[s]", "M8[D]", "U3", "S2"
DTYPES += ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fnuz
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


def test_a_read_only_array_is_replaced(world, folder):
    def make():
        return {"a": {"w": np.broadcast_to(0.0, 2)}}

    assert resumed(world, folder, make, lambda s: s["a"].update(w=np.ones(2)))["a"]["w"].sum() == 2


def test_a_defaultdict_keeps_its_factory(world, folder):
    class Counts:
        def __init__(self):
            self.counts = collections.defaultdict(lambda: 3)

        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts = state["counts"]

    def make():
        return {"own": {"first": collections.defaultdict(lambda: 7)}, "object": Counts()}

    def change(state):
        state["own"]["first"]["a"] += 1
        state["own"]["sets"] = collections.defaultdict(set, a={1})

    state = resumed(world, folder, make, change)
    assert (state["own"]["first"]["a"], state["own"]["first"]["b"]) == (8, 7)
    assert (state["own"]["sets"]["a"], state["own"]["sets"]["b"]) == ({1}, set())
    assert state["object"].counts["new"] == 3


class Phase(enum.IntEnum):
    WARM = 1
    COLD = 2


def late_values():
    return {
        "deque": collections.deque([1, np.ones(2)], maxlen=3),
        "sets": [{1, 2}, frozenset({(1, "a")})],
        "namespace": types.SimpleNamespace(a=1, b=[Phase.COLD]),
        "plain": [bytearray(b"ab"), 1 - 2j, range(1, 9, 2), pathlib.Path("a/b")],
        "by_phase": {Phase.WARM: 1},
        "scalars": [np.complex128(1j), np.longdouble(1) / 3, np.datetime64("2020-01-02", "ns")],
        "arrays": [np.arange(6).reshape(2, 3).astype(kind) for kind in DTYPES],
        "empty": np.empty((0, 2), "complex128"),
        "records": np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
        "masked": np.ma.array([1.0, 2.0], mask=[True, False], fill_value=-1),
    }


def test_every_kind_of_value_comes_back_when_added_late(world, folder):
    state = resumed(world, folder, dict, lambda state: state.update(late_values()))
    assert repr(state) == repr(late_values()) == repr(load_checkpoint(folder))
    assert state["scalars"][1] == np.longdouble(1) / 3 and state["masked"].data[0] == 1


def test_containers_and_arrays_of_every_kind_are_restored_in_place(world, folder):
    def make():
        return {
            "deque": collections.deque(maxlen=2),
            "set": {0},
            "bytes": bytearray(1),
            "namespace": types.SimpleNamespace(w=np.zeros(1, "complex128")),
            "masked": np.ma.zeros(2),
            "order": {"a": 1, "b": 2},
        }

    def change(state):
        state["deque"].extend([1, 2, 3])
        state["set"] ^= {0, 5}
        state["bytes"] += b"x"
        state["namespace"].w += 1j
        state["namespace"].later = 4
        state["masked"][1] = np.ma.masked
        state["order"]["a"] = state["order"].pop("a")

    expected = make()
    with Run(world, folder, state=expected, progress=False):
        change(expected)
    held = make()
    with Run(world, folder, state=dict(held), progress=False):
        assert repr(held) == repr(expected)


def test_a_container_that_was_replaced_by_another_kind_comes_back_as_that(world, folder):
    def change(state):
        state["recent"] = collections.deque([1, 2], maxlen=2)

    state = resumed(world, folder, lambda: {"recent": []}, change)
    assert repr(state["recent"]) == "deque([1, 2], maxlen=2)"


def test_a_local_class_comes_back_wherever_it_is_put_later(world, folder):
    def make():
        local = collections.namedtuple("Local", "loss")
        mode = enum.Enum("Mode", "A B")
        return {"history": [local(mode.A)]}

    def change(state):
        (first,) = state["history"]
        state["history"].append(first._replace(loss=type(first.loss).B))

    first, second = resumed(world, folder, make, change)["history"]
    assert second.loss is type(first.loss).B


def test_generators_of_every_kind_go_on(world, folder):
    def make():
        return {"python": random.Random(1), "legacy": np.random.RandomState(1)}

    def draw(state):
        return state["python"].gauss(0, 1), state["legacy"].normal()

    unbroken = make()
    draw(unbroken)
    assert draw(resumed(world, folder, make, draw)) == draw(unbroken)
