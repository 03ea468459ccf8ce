"""What a Run tells the probe of `hpcload verify`.

`Run` calls this on entry and in `step`, only in a program that `hpcload verify` has started.
"""

from collections.abc import Mapping
from typing import Any

from hpcload.checkpoint.fit import parts
from hpcload.checkpoint.state import contents_of
from hpcload.gate import JobWide, participant_of
from hpcload.generators import is_generator
from hpcload.probe.probe import Probe
from hpcload.run.saver import Saver
from hpcload.trees import walk
from hpcload.trees.arrays import dtype_name, is_array, kind_of

_TWISTER_WORDS = 625  # in the state of Python's generator
_TORCH_STATE_BYTES = 5056


def _is_random_state(node: Any) -> bool:
    """Tell a generator's state, also where an object of the user's has put it in its own."""
    if isinstance(node, Mapping):
        return "bit_generator" in node
    if isinstance(node, tuple | list):
        is_legacy = bool(node) and isinstance(node[0], str) and node[0] == "MT19937"
        return is_legacy or (len(node) == _TWISTER_WORDS and type(node[0]) is int)
    if not is_array(node):
        return False
    is_torch_state = dtype_name(node) == "uint8" and node.shape == (_TORCH_STATE_BYTES,)
    return is_torch_state or kind_of(node).is_random_key(node)


def _children(node: Any) -> walk.Children | None:
    """Leave out random streams, and loaders' positions, whose batches are compared instead."""
    is_position = isinstance(node, Mapping) and {"fingerprint", "within"} <= node.keys()
    if is_position or _is_random_state(node):
        return {}
    return walk.state_children(node)


def _comparable(_: walk.Path, value: Any) -> Any:
    # Sums such as a `Metrics`' are each rank's own until a save.
    if is_generator(value) or isinstance(participant_of(value), JobWide):
        return None
    return value


def _leaves(saver: Saver) -> dict[str, Any]:
    contents = contents_of(walk.map_leaves(_comparable, dict(saver.state.live), parts))
    return {repr(walk.name_of(path)): leaf for path, leaf in walk.leaves(contents, _children)}


def report_entry(probe: Probe, saver: Saver) -> None:
    """Call this once the state has been restored. Collective."""
    probe.enter_run(lambda: saver.step, _leaves(saver))


def report_step(probe: Probe, saver: Saver) -> None:
    """Call this in a step that counts, before any save. Collective."""
    accumulates = saver.channel.agree("run.step", saver.state.is_accumulating())[1]
    is_whole = not accumulates and saver.may_save()
    state = None
    if is_whole:
        state = _leaves(saver)
    if probe.step(state):
        saver.policy.stop("hpcload verify")
