"""The stored form of a loader's position, and its migrations.

Version 1 fixes the keys of the identity and the place, Permutation's order, and Rows.fingerprint.
Version 2 adds the keys of `Ordering.state`. Version 3 adds "batches" and a checkpoint's marks, and
keeps a user's sampler by its state, and a mixture's sources by their names. It has "skipped"
once a sample has been left out.

`state_dict` and `load_state_dict` of a `Loader` or a `Sampler` call `encode` and `decode`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hpcload.errors import ArgumentError, ArgumentTypeError, integer
from hpcload.loader.position.passes import Place, State

VERSION = 3
MARKS = "loop_marks"
MOST_SEED = 2**64 - 1
_PLACE_KEYS = "version", "seed", "epoch", "position", "within"


class Marks(NamedTuple):
    """What a Run's checkpoint keeps of a loader's loop and of its pass under way."""

    trains: bool = False
    leads: bool = False
    looping: bool = False
    iteration: int | None = None  # the epoch that `epochs` had yielded
    used: bool = False  # whether a further pass in that epoch is a second pass
    entry: int = 0
    state: State | None = None  # None if no pass was under way
    start: Place | None = None  # before the batches of that pass's last round
    head: Place | None = None  # after them
    waiting: bool = False  # whether the next step consumes them


class Saved(NamedTuple):
    """A position, as it is stored."""

    seed: int
    place: Place
    marks: Marks | None = None


def encode(saved: Saved, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON-safe form. `identity` is what a loader must share with it."""
    place = saved.place
    state = {"version": VERSION, **identity, "seed": saved.seed, "epoch": place.epoch}
    state["position"] = place.offset
    state["within"] = place.within if place.offset else None
    state["batches"] = place.batches
    if saved.marks is not None:
        marks = saved.marks._asdict()
        if saved.marks.state is not None:
            marks.update(state=int(marks["state"]), start=[*marks["start"]], head=[*marks["head"]])
        state[MARKS] = {**marks, "place": [place.epoch, place.offset], "at_end": place.at_end}
    return state


def decode(
    state: Mapping[str, Any], identity: Mapping[str, Any], count: Callable[[int, int], int]
) -> Saved:
    """Undo `encode`, or refuse a state that is not of this data and this kind of order.

    `count` gives the batches before an epoch and an offset, for states that did not keep them.
    """
    _check(state, identity)
    if state["version"] < 3:
        state = _from_version_2(state, count)
    epoch = int(state["epoch"])
    offset = int(state["position"])
    place = Place(epoch, offset, state["within"], integer("batches", state.get("batches")))
    stored = dict(state.get(MARKS) or {})
    # The marks hold only where they were made, and the program may have moved the position.
    if list(stored.pop("place", ())) != [epoch, offset]:
        return Saved(int(state["seed"]), place)
    place = place._replace(at_end=stored.pop("at_end"))
    if stored["state"] is not None:
        stored["state"] = State(stored["state"])
        stored.update(start=Place(*stored["start"]), head=Place(*stored["head"]))
    return Saved(int(state["seed"]), place, Marks(**stored))


def _from_version_2(state: Mapping[str, Any], count: Callable[[int, int], int]) -> dict[str, Any]:
    """Version 1 has the same keys of the position. Neither counted batches.

    A mixture's migration has counted them, if its epochs had another length.
    """
    return {"batches": count(state["epoch"], state["position"]), **state}


def _check(state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"A loader state is a dict, not a {type(state).__name__}.")
    if state.get("version", VERSION) not in range(1, VERSION + 1):
        raise ArgumentError(
            f"The loader state has format version {state['version']!r}, and this hpcload "
            f"reads up to version {VERSION}. Upgrade hpcload."
        )
    missing = [key for key in (*_PLACE_KEYS, *identity) if key not in state]
    if missing:
        raise ArgumentError(f"This is no loader state: it lacks {', '.join(missing)}.")
    for key, ours in identity.items():
        if state[key] != ours:
            other = "kind of order" if key == "shuffle" else "data set"
            raise ArgumentError(
                f"The state is of another {other}: its {key} is {state[key]!r}, not {ours!r}."
            )
    integer("seed", state["seed"], 0, MOST_SEED)
    integer("epoch", state["epoch"])
    most = 2**63 - 1 if state["within"] else identity["length"]
    integer("position", state["position"], 0, most)
