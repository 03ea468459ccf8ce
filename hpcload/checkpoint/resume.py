"""Collect the entries that a checkpoint holds, and restore a program's state from one.

`restore.py` chooses the checkpoint, and `loading.py` copies the values.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from hpcload.checkpoint import encoding, loading, migrations
from hpcload.checkpoint.branching import describe_branch
from hpcload.checkpoint.division import Division
from hpcload.checkpoint.fit import compare, compare_keys
from hpcload.checkpoint.format import STATE, Checkpoint
from hpcload.checkpoint.framework import Restore
from hpcload.checkpoint.ranks import GLOBAL, WHAT, Regrouping, contrast, listing
from hpcload.checkpoint.stage import NodeStage
from hpcload.checkpoint.state import State
from hpcload.checkpoint.stored import Stored
from hpcload.comm.abort import say
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.world import World, context_of
from hpcload.errors import CheckpointError
from hpcload.gate import Gate, gate_of
from hpcload.generators import capture_generators, is_generator, restore_generators
from hpcload.trees import walk

_WORTH_STAGING = 1 << 14  # elements: fewer are read sooner than the ranks synchronise


def entries(state: State, run_facts: dict[str, Any]) -> dict[str, Any]:
    """Return what the writer saves. Call `state.begin()` first. Collective."""
    users = {STATE + name: each for name, each in state.capture().items()}
    return {**users, "run": run_facts, "generators": capture_generators(), "layout": state.layout()}


def restore(
    world: World,
    found: Checkpoint,
    state: State,
    *,
    division: Division | None = None,
    branching: bool = False,
    kept: Mapping[walk.Path, Any] | None = None,
) -> dict[str, Any]:
    """Put the state and the global generators back, and return the run's facts. Collective.

    With `branching`, entries that only the checkpoint or only the program has are passed over.
    `kept` marks a second restore within one job, and gives values that take the place of saved
    ones. Raises `CheckpointError`, before anything is changed, if the checkpoint does not fit.
    """
    context = context_of(world)
    if division is None:
        division = Division(context, context)
    if len(found.groups) != len(division.groups):
        _require_alike_parts(division, found, state)
    gate = gate_of(context)
    savers = division.savers(found.groups)
    # Each part restores by itself, since stages have other entries.
    with division.whole.together(WHAT):
        source = _Source(division.part, found, savers, state)
        return _restore_part(division.part, gate, source, state, branching, kept)


def _require_alike_parts(division: Division, found: Checkpoint, state: State) -> None:
    """Raise unless the saved parts of the world are equal, but for their random streams."""
    channel = division.whole
    groups = found.groups
    names = [key.removeprefix(STATE) for key in found.manifest["differing"]]
    paths: set[walk.Path] = set()
    with channel.together(WHAT):
        source = _Source(channel, found, groups[0], state)
        pairs = [pair for ranks in groups[1:] for pair in zip(groups[0], ranks, strict=True)]
        for pair in pairs[channel.rank :: channel.size]:
            first, other = ({name: source.entry(rank, name) for name in names} for rank in pair)
            paths |= contrast(first, other, {}, set())[1]
    streams = {path for path, each in state.leaves().items() if is_generator(each)}
    paths = {path for path in paths if not any(path[: len(x)] == x for x in streams)}
    paths = channel.merge(WHAT, paths, set.union)
    if paths:
        text = (
            f"{listing(paths)} differed between the {len(groups)} parts that saved the checkpoint, "
            f"as the stages of a pipeline do, so {len(division.groups)} cannot take it over. "
            f"Resume on {len(groups)} parts, of any size. For another layout, begin a new run "
            "with the weights from load_checkpoint."
        )
        raise shared_by_all(CheckpointError(text))


def _restore_part(
    channel: Channel,
    gate: Gate,
    source: "_Source",
    state: State,
    branching: bool,
    kept: Mapping[walk.Path, Any] | None,
) -> dict[str, Any]:
    manifest = source.manifest
    again = kept is not None
    regrouping = None
    with channel.together(WHAT):
        state.find_weights(gate)
        layout = source.layout()
        saved = source.state()
    with channel.together(WHAT):
        notice = ""
        if branching and layout["outline"] != state.outline.hash:
            saved, notice = _branch(state, saved, again)
        if not again:
            _compare(state, saved, layout, branching)
        leaves = {path: each for path, each in state.leaves().items() if path[0] in saved}
        restores = {
            name: Restore(leaves, saved, layout["frameworks"].get(name), branching, again)
            for name in state.frameworks
        }
        for name, framework in state.frameworks.items():
            framework.prepare(restores[name])
    if not source.same_ranks:
        regrouping = Regrouping(channel, source.savers, manifest["step"], source.entry)
        names = [key.removeprefix(STATE) for key in manifest["differing"]]
        names = [name for name in names if name in saved or not branching]
        from_first_rank: set[walk.Path] = set()
        for name, framework in state.frameworks.items():
            from_first_rank |= framework.from_first_rank(restores[name])
        regrouping.find_own_streams(names, leaves, state.first_streams, from_first_rank)
    with channel.together(WHAT):
        if regrouping is not None:
            saved = _with_values(saved, regrouping.own_values(leaves, saved))
        saved = _with_values(saved, kept or {})
        for name, framework in state.frameworks.items():
            framework.before_load(restores[name])
        objects = _assign(state, saved, layout, again)
    _load_objects(channel, state, objects)
    gate.after_restore()
    state.updated_in_place.update(layout["updated_in_place"])
    with channel.together(WHAT):
        if regrouping is None:
            restore_generators(loading.read(source.entry(source.saver, GLOBAL)))
        else:
            regrouping.restore_global_generators(loading.read)
        facts = source.facts()
    if notice and channel.rank == 0:
        say(f"{notice}.")
    return facts


class _Source:
    """Decodes the entries of a checkpoint, for the program that has `state`."""

    def __init__(
        self, channel: Channel, found: Checkpoint, savers: list[int], state: State
    ) -> None:
        self._channel = channel
        self._found = found
        self._classes = state.outline.classes
        self._reader = functools.lru_cache(4)(self._open)
        self.manifest = found.manifest
        self.savers = savers  # the ranks whose state this channel's ranks take
        self.same_ranks = len(savers) == channel.size
        self.saver = savers[0]
        if self.same_ranks:
            self.saver = savers[channel.rank]

    def _open(self, rank: int) -> tuple[dict[str, Any], encoding.Load]:
        trees, load = self._found.reader(rank)
        return migrations.migrate_trees(trees, self._found.manifest["version"]), load

    def entry(self, rank: int, name: str | None) -> Any:
        """Return an entry or the `GLOBAL` generators as `rank` had them, for this rank to read."""
        trees, load = self._reader(rank)
        key = "generators"
        if name is not None:
            key = STATE + name
        return encoding.decode(trees.get(key), load, True, self._classes)

    def facts(self) -> dict[str, Any]:
        """Return the run's facts."""
        trees, load = self._reader(0)
        facts: dict[str, Any] = encoding.decode(trees["run"], load)
        return facts

    def layout(self) -> dict[str, Any]:
        """Return what `State.layout` gave."""
        trees, load = self._reader(self.saver)
        names = trees.keys() & {"layout", "outline"}
        found = {k: encoding.decode(trees[k], load) for k in names}
        return migrations.migrate_layout(found, self._found.manifest["version"])

    def state(self) -> dict[str, Any]:
        """Return this rank's entries, or the first saver's on another count. Collective to read."""
        channel = self._channel
        trees, load = self._reader(self.saver)
        stage = None
        if channel.topology.lanes > 1:
            stage = NodeStage(channel, WHAT)
        per_rank = []  # entries that each rank must read by itself
        if self.same_ranks:
            per_rank = self._found.manifest["differing"]

        def staged(name: str, kind: str) -> Stored:
            stored = load(name, kind)
            if math.prod(stored.shape) >= _WORTH_STAGING:
                stored.stage = stage
            return stored

        saved = {}
        for key, tree in trees.items():
            if key.startswith(STATE):
                loader: encoding.Load = staged
                if key in per_rank:
                    loader = load
                saved[key.removeprefix(STATE)] = encoding.decode(tree, loader, True, self._classes)
        return saved


def _branch(state: State, saved: dict[str, Any], again: bool) -> tuple[dict[str, Any], str]:
    """Return the entries that a branch takes, and what to tell the user."""
    ours = state.declared()
    common = {name: each for name, each in saved.items() if name in ours}
    if again:
        return common, ""
    streams = {name for name, each in ours.items() if is_generator(each)}
    return common, describe_branch(state.capture(), saved, streams)


def _compare(
    state: State, saved: Mapping[str, Any], layout: Mapping[str, Any], branching: bool
) -> None:
    """Raise unless the entries fit. One that both jobs began alike may have changed since."""
    if layout["outline"] == state.outline.hash:
        return
    ours = state.declared()
    first = layout["entry_outlines"]
    if not branching:
        added_later = set()
        if first:  # older checkpoints have no outlines
            added_later = saved.keys() - first.keys() - ours.keys()
        compare_keys(ours, [name for name in saved if name not in added_later], ())
    for name in saved:
        if name in ours and first.get(name) != state.outline.entry_hashes[name]:
            compare(ours[name], saved[name], (name,))


def _with_values(tree: Any, values: Mapping[walk.Path, Any]) -> Any:
    """Return a saved tree with `values` at those of their paths that it has."""
    if () in values:
        return values[()]
    items = walk.state_children(tree)
    if not values or items is None:
        return tree
    below: dict[Any, dict[walk.Path, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    return walk.update(tree, {k: _with_values(x, below.get(k, {})) for k, x in items.items()})


def _assign(
    state: State, saved: Mapping[str, Any], layout: Mapping[str, Any], again: bool
) -> list[tuple[Any, Any, walk.Path]]:
    """Restore all but the objects, and return those, each with its saved state and its path."""
    retyped = set(layout["retyped"])
    if again:  # the containers that have their saved types by now must stay the same objects
        retyped ^= set(state.outline.retyped(state.live))
    assignment = loading.Assignment(retyped)
    values = {k: assignment.assign(state.live.get(k), each, (k,)) for k, each in saved.items()}
    if walk.update(state.live, state.declared() | values) is not state.live:
        raise CheckpointError("state must be a dict, to take what is immutable within it.")
    return assignment.objects


def _load_objects(
    channel: Channel, state: State, objects: list[tuple[Any, Any, walk.Path]]
) -> None:
    frameworks = state.frameworks.values()

    def is_model(value: Any) -> bool:
        return any(each.is_model(value) for each in frameworks)

    def load(value: Any, saved: Any, path: walk.Path) -> None:
        if not any(each.load(value, saved, path) for each in frameworks):
            loading.load(value, saved, path)

    with channel.together(WHAT):  # first, since an optimizer may look at its model as it loads
        for value, saved, path in objects:
            if is_model(value):
                load(value, saved, path)
    for name in state.outline.entry_hashes:  # one at a time, since some are collective
        with channel.together(WHAT):
            for value, saved, path in objects:
                if path[0] == name and not is_model(value):
                    load(value, saved, path)
