"""How loaders learn that a step has followed their batches."""

from collections.abc import Callable


def _ignore() -> None:
    pass


class Updates:
    """A world's one hook for `opt.step` and `grads.reduce`, which call `on_update`.

    Loaders set the hook, since the layer of the gradients cannot import them.
    """

    def __init__(self) -> None:
        self.on_update: Callable[[], None] = _ignore
