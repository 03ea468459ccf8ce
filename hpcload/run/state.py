"""Read the user's objects for a checkpoint, and restore them in place."""

import random
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World
from hpcload.errors import ArgumentTypeError, CheckpointError, MismatchError
from hpcload.exchange.replicas import check_replicas
from hpcload.exchange.server.client import ParameterServer
from hpcload.run.telemetry.metrics import Metrics
from hpcload.trees.arrays import (
    align_state,
    assign,
    describe,
    digest,
    is_array,
    is_tensor,
    leaves,
)

SHARED = Metrics, ParameterServer  # their state is the job's, once the ranks have settled it


def is_generator(value: Any) -> bool:
    """Tell whether `value` is a random number generator of NumPy or PyTorch."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.random.Generator) or bool(torch and type(value) is torch.Generator)


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _in_place(value: Any) -> bool:
    """Tell whether the program may hold references into `value`."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_in_place, value.values() if isinstance(value, Mapping) else value))
    return is_array(value) or _has_state(value) or is_generator(value)


def check(state: Any) -> None:
    """Refuse a `state` that cannot be restored in place."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ArgumentTypeError(f"state must be a dict by name, not {type(state).__name__}.")
    for name, value in state.items():
        if not isinstance(value, MutableMapping | list) and not _in_place(value):
            raise ArgumentTypeError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. "
                "Put it in a dict."
            )


def capture(value: Any) -> Any:
    """Return the plain contents of `value`. Arrays are not copied."""
    if _has_state(value):
        return value.state_dict()
    if is_generator(value):
        return value.get_state() if hasattr(value, "get_state") else value.bit_generator.state
    if not _in_place(value) or is_array(value):
        return value
    if isinstance(value, Mapping):
        return {key: capture(each) for key, each in value.items()}
    return (list if isinstance(value, list) else tuple)(map(capture, value))


def _misfit(path: str, problem: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint does not fit the program: {path!r} {problem}.")


def _compare_keys(ours: Any, saved: Any, path: str) -> None:
    for key in (*ours, *saved):
        if (key in ours) != (key in saved):
            where = "the program" if key in ours else "the checkpoint"
            raise _misfit(f"{path}/{key}".lstrip("/"), f"is only in {where}")


def compare(ours: Any, saved: Any, path: str = "") -> None:
    """Raise, naming the key, unless `saved` can be restored into `ours`."""
    if is_array(ours):
        if not is_array(saved) or describe(saved) != describe(ours):
            theirs = describe(saved) if is_array(saved) else f"a {type(saved).__name__}"
            raise _misfit(path, f"is {describe(ours)}, but was saved as {theirs}")
        if not is_tensor(ours) and not ours.flags.writeable:
            raise _misfit(path, "is read-only")
    elif _has_state(ours):
        if hasattr(ours, "named_parameters") and isinstance(saved, Mapping):
            # PyTorch would load the layers that fit before it complained.
            _compare_keys(mine := ours.state_dict(), saved, path)
            for name, _ in ours.named_parameters():
                if name in mine and not sys.modules["torch"].nn.parameter.is_lazy(mine[name]):
                    compare(mine[name], saved[name], f"{path}/{name}")
    elif isinstance(ours, Mapping | list | tuple) and (_in_place(ours) or "/" not in path):
        if not isinstance(saved, Mapping if isinstance(ours, Mapping) else list | tuple):
            raise _misfit(path, f"is a {type(ours).__name__}, but was a {type(saved).__name__}")
        if _in_place(ours) or not path:
            ours, saved = _by_key(ours), _by_key(saved)
            _compare_keys(ours, saved, path)
            for key in ours:
                compare(ours[key], saved[key], f"{path}/{key}".lstrip("/"))


def _by_key(container: Any) -> Any:
    return container if isinstance(container, Mapping) else dict(enumerate(container))


def restore(ours: Any, saved: Any, path: str, filled: dict[int, Any]) -> None:
    """Copy `saved`, which `compare` has passed, into `ours`.

    `filled` has the plain containers restored so far, by id: two entries may begin as one object.
    """
    if is_array(ours):
        assign(ours, saved)
    elif _has_state(ours) or is_generator(ours):
        try:
            if isinstance(ours, np.random.Generator):
                ours.bit_generator.state = saved
            else:
                (ours.set_state if is_generator(ours) else ours.load_state_dict)(saved)
        except Exception as error:
            raise _misfit(path, f"refuses it: {str(error).rstrip('.')}") from error
        if (torch := sys.modules.get("torch")) and isinstance(ours, torch.optim.Optimizer):
            align_state(ours)
    else:
        before, after = _by_key(ours), dict(_by_key(saved))
        for key, value in after.items():
            if id(held := before.get(key)) in filled:
                alike = not _in_place([held, value]) and held == value
                after[key] = held if alike else value
            elif (referenced := _in_place(held)) or _both_containers(held, value):
                if not referenced:
                    filled[id(held)] = held
                restore(held, value, f"{path}/{key}", filled)
                after[key] = held
        if isinstance(ours, list):
            ours[:] = after.values()
        elif isinstance(ours, MutableMapping):
            for key in ours.keys() - after.keys():
                del ours[key]
            for key, value in after.items():
                ours[key] = value


def _both_containers(ours: Any, saved: Any) -> bool:
    return any(isinstance(ours, k) and isinstance(saved, k) for k in (MutableMapping, list))


def check_alike(world: World, state: Mapping[str, Any], step: int) -> None:
    """Raise unless the arrays of `state` are the same on every rank. Collective."""
    chosen = {name: value for name, value in state.items() if not isinstance(value, SHARED)}
    arrays = {path: value for path, value in leaves(chosen) if is_array(value)}
    if arrays and (ranks := check_replicas(world, arrays)):
        channel, mine = world._channel, {path: digest(each) for path, each in arrays.items()}
        first = channel.share("run.step", lambda: mine)
        paths = channel.merge("run.step", [k for k in first if mine.get(k) != first[k]], max)
        raise shared_by_all(
            MismatchError(
                f"At step {step:,} the state of {channel.topology.names(ranks)} differs from the "
                f"other ranks' in {paths[:5]}. Look for an update that uses local values."
            )
        )


def capture_generators() -> dict[str, Any]:
    """Return the state of the global random number generators."""
    version, words, gauss = random.getstate()
    found: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.get_rng_state().numpy()
    return found


def restore_generators(saved: Mapping[str, Any]) -> None:
    """Undo `capture_generators`."""
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(saved["numpy"])
    if "torch" in saved and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(saved["torch"]))
        if "cuda" in saved and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.tensor(saved["cuda"]))
