"""The state of random number generators: the global ones, and the user's own."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.streams.rank_streams import STREAMS
from hpcload.trees import walk


def is_generator(value: Any) -> bool:
    """Tell whether `value` is a random number generator of Python, NumPy or PyTorch."""
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(value, random.SystemRandom)
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Generator


def generator_state(generator: Any) -> Any:
    """Return a generator's state, as a checkpoint holds it."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Undo `generator_state`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    else:
        generator.set_state(state)


def seeded_state(generator: Any, seed: int) -> Any:
    """Return the state of a new generator of the same kind, given a seed of 64 bits."""
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(seed).state
    if isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator_state(generator)["bit_generator"])
        return generator_state(np.random.RandomState(kind(seed)))
    if isinstance(generator, random.Random):
        return generator_state(random.Random(seed))
    return type(generator)(generator.device).manual_seed(seed).get_state()


def seed_global_generator(name: str, seed: int) -> None:
    """Give a seed of 64 bits to the generator that `capture_generators` has under `name`."""
    torch = sys.modules.get("torch")
    if name == "python":
        random.seed(seed)
    elif name == "numpy":
        np.random.seed(divmod(seed, 2**32))
    elif name == "torch" and torch:
        torch.default_generator.manual_seed(seed)
    elif name == "cuda" and torch:
        torch.cuda.manual_seed_all(seed)


def capture_generators() -> dict[str, Any]:
    """Return the state of the global random number generators, as it is outside a step."""
    with STREAMS.common():
        return global_states() | {"steps": STREAMS.state()}


def global_states() -> dict[str, Any]:
    """Return the states of the global generators, as they are now."""
    version, words, gauss = random.getstate()
    found: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    torch = sys.modules.get("torch")
    if torch:
        found["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.get_rng_state().numpy()
            # A model may be on another GPU than the current one.
            found["gpus"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]
    return found


def restore_generators(saved: Mapping[str, Any]) -> None:
    """Undo `capture_generators`."""
    STREAMS.restore(saved.get("steps"))
    set_global_states(saved)


def set_global_states(saved: Mapping[str, Any]) -> None:
    """Undo `global_states`."""
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(saved["numpy"])
    torch = sys.modules.get("torch")
    if torch and "torch" in saved:
        torch.set_rng_state(torch.tensor(saved["torch"], device="cpu"))
        if "cuda" in saved and torch.cuda.is_available():
            for gpu, state in enumerate(saved.get("gpus", ())[: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(torch.tensor(state, device="cpu"), gpu)
            # Last, since a rank's current GPU may have another number now.
            torch.cuda.set_rng_state(torch.tensor(saved["cuda"], device="cpu"))


def global_generators() -> dict[str, Any]:
    """Return the generators that code draws from when it names none."""
    torch = sys.modules.get("torch")
    found: dict[str, Any] = {"Python's": random, "NumPy's": np.random}
    if torch:
        found["PyTorch's"] = torch.default_generator
    return found


def _as_list(_: walk.Path, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.tolist()
    return leaf


def plain_state(generator: Any) -> Any:
    """Return the state of a generator of Python, NumPy or PyTorch, as JSON can hold it."""
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy().tobytes().hex()
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]
    if hasattr(generator, "get_state"):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return walk.map_leaves(_as_list, state)


def set_plain_state(generator: Any, state: Any) -> None:
    """Undo `plain_state`."""
    if hasattr(generator, "manual_seed"):
        generator.set_state(
            sys.modules["torch"].tensor([*bytes.fromhex(state)], device="cpu").byte()
        )
    elif hasattr(generator, "getstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


class Snapshot:
    """The states of some generators, by name, as they are now."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators
        self.states = {name: plain_state(each) for name, each in generators.items()}

    def drawn(self) -> list[str]:
        """Return the names of those that have been drawn from since the snapshot."""
        return [k for k, each in self._generators.items() if plain_state(each) != self.states[k]]

    def restore(self) -> None:
        """Put the generators back in the snapshot's states."""
        for name in self.drawn():
            set_plain_state(self._generators[name], self.states[name])
