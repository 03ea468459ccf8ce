"""The state of random number generators: the global ones, and the user's own."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_generator(value: Any) -> bool:
    """Tell whether `value` is a random number generator of NumPy or PyTorch."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.random.Generator) or bool(torch and type(value) is torch.Generator)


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
