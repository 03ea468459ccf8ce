"""What a run's checkpoint holds, and how the program's state comes back from one."""

import math
from collections.abc import Mapping
from typing import Any

from hpcload.checkpoint import encoding
from hpcload.checkpoint.format import STATE, Checkpoint
from hpcload.checkpoint.stage import NodeStage
from hpcload.checkpoint.state import State
from hpcload.checkpoint.stored import Stored
from hpcload.comm.world import World, channel_of, context_of
from hpcload.gate import Gate
from hpcload.generators import capture_generators, restore_generators
from hpcload.trees import walk

_WHAT = "entering a Run"
_WORTH_STAGING = 1 << 14  # elements: fewer are read sooner than the ranks synchronise


def entries(state: State, run_facts: dict[str, Any]) -> dict[str, Any]:
    """Return what the writer saves. Call `state.begin()` first."""
    users = {STATE + name: each for name, each in state.capture().items()}
    facts = {"outline": state.outline, "layout": state.layout()}
    return {**users, "run": run_facts, "generators": capture_generators(), **facts}


def restore(
    world: World,
    found: Checkpoint,
    state: State,
    *,
    branching: bool = False,
    kept: Mapping[walk.Path, Any] | None = None,
) -> dict[str, Any]:
    """Put the state and the global generators back, and return the run's facts. Collective."""
    channel = channel_of(world)
    manifest = found.manifest
    same = manifest["ranks"] == channel.size
    with channel.together(_WHAT):
        first, load_first = found.reader()
        own, load_own = found.reader(channel.rank)
    trees, load = (own, load_own) if same else (first, load_first)
    stage = NodeStage(channel, _WHAT) if channel.topology.lanes > 1 else None

    def staged(name: str, kind: str) -> Stored:
        stored = load(name, kind)
        stored.stage = stage if math.prod(stored.shape) >= _WORTH_STAGING else None
        return stored

    def read() -> tuple[Any, Any, Any]:
        apart = manifest["differing"] if same else ()  # each rank reads such an entry itself
        saved = {
            k.removeprefix(STATE): encoding.decode(tree, load if k in apart else staged, True)
            for k, tree in trees.items()
            if k.startswith(STATE)
        }
        if kept:
            saved = walk.map_leaves(kept.get, saved, make=walk.update)
        return saved, trees.get("outline"), encoding.decode(trees.get("layout"), load)

    state.restore(channel, _WHAT, read)
    context_of(world).attribute(Gate).after_restore()
    if channel.rank < manifest["ranks"]:
        restore_generators(encoding.decode(own["generators"], load_own))
    run: dict[str, Any] = encoding.decode(first["run"], load_first)
    return run
