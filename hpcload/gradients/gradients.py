"""The weighted mean of NumPy gradients over adds and ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, amount
from hpcload.gate import Gate
from hpcload.gradients.choice import host_window
from hpcload.gradients.drift import Drift
from hpcload.gradients.options import Options
from hpcload.gradients.review import Review
from hpcload.gradients.shapes import Shapes
from hpcload.probe.probe import PROBE
from hpcload.streams.rank_streams import STREAMS
from hpcload.trees import walk
from hpcload.trees.arrays import by_name, describe, kind_of
from hpcload.trees.trained import Trained


def _converter(like: Any) -> Callable[[NDArray[Any]], Any] | None:
    """Return a function that gives a mean the library and dtype of `like`, if it needs one."""
    kind = kind_of(like)
    dtype = like.dtype
    _, note = kind.to_host(like)
    if note is None and dtype.itemsize >= 4:
        return None
    return lambda mean: kind.from_host(mean.astype(dtype), note)


class Gradients:
    """Accumulates gradients shaped as `like`, a dict or any tree of arrays. Collective to make.

    - `max_norm` clips the mean by its global L2 norm.
    - `algorithm` is as in `World.allreduce`.
    - `reproducible` makes the bits of the mean independent of which rank added what. Identical
      weights need more, which the manual's page on reproducibility lists.
    - `compression="bfloat16"` halves the float32 traffic between nodes.
    - `nonfinite` is "raise" or "skip": what all ranks do about NaN or infinity on one.
    """

    def __init__(
        self,
        world: World,
        like: Any,
        *,
        max_norm: float | None = None,
        algorithm: str = "auto",
        reproducible: bool = False,
        compression: str | None = None,
        nonfinite: str = "raise",
    ) -> None:
        with channel_of(world).together("Gradients") as details:
            options = Options(max_norm, algorithm, reproducible, compression, nonfinite).checked()
            forms = Shapes(like)
            self._forms = forms
            # Only the containers are kept, so that the caller may let go of the arrays.
            tree = like
            like = by_name(like)
            is_flat_dict = type(tree) is dict and forms.flat
            self._tree = None
            if not is_flat_dict:
                self._tree = walk.fill(tree, dict.fromkeys(like, ...))
            details.update(options._asdict())
            details.update({repr(name): describe(array) for name, array in like.items()})
        flat = {name: (like[name].size, dtype) for name, dtype in forms.dtypes.items()}
        self._window = host_window(world, "grads.reduce", flat, options)
        means = dict(zip(flat, self._window.results, strict=True))
        self._means = {name: means[name].reshape(array.shape) for name, array in like.items()}
        self._converters = {}
        for name, array in like.items():
            convert = _converter(array)
            if convert is not None:
                self._converters[name] = convert
        self._trained = Trained(like)
        self._drift = Drift(channel_of(world), self._trained)
        self._review = Review(channel_of(world), self._window.updates, "grads.reduce")
        self._gate = context_of(world).attribute(Gate)
        self._gate.trainers.add(self._trained)
        self._gate.model_wide[self] = options.model_wide()
        if PROBE is not None:
            PROBE.add_trainer()
        STREAMS.add_trainer(self)

    @property
    def norm(self) -> float | None:
        """The L2 norm of the last mean, before clipping."""
        return self._window.norm

    @property
    def skipped(self) -> int:
        """How many steps `nonfinite="skip"` has dropped."""
        return self._window.skipped

    def add(self, arrays: Any, weight: float | None = None, *, last: bool = False) -> None:
        """Add a gradient that is the mean over `weight` samples. Weight 0 adds nothing.

        By default those are the rows of the batch or micro-batch that a loader has just delivered.
        `last` promises that `reduce` comes next, and that the arrays stay unchanged until then.
        On one node, that spares a step's only add part of its copy.
        """
        if weight is None:
            weight = self._review.default_weight()
        else:
            weight = amount("weight", weight, zero=True)
        window = self._window
        given = self._forms.check(arrays, whole=True)
        if window.closed:
            raise ArgumentError("The add before this one had last=True, so reduce must come next.")
        if PROBE is not None:
            PROBE.note_precision(given.values())
        if not self._trained.means:
            self._trained.note_gradients(given.values())
        window.closed = bool(last)
        put: Callable[[int, Any], None] = window.put
        if last:
            put = window.put_stable
        if weight:
            window.begin(weight)
            for k, values in enumerate(given.values()):
                put(k, np.ascontiguousarray(values, window.slots[k].dtype))
        else:
            window.weightless += 1

    def reduce(self) -> Any:
        """Return the weighted mean of all adds of all ranks, clipped; None if skipped. Collective.

        NumPy's arrays are this rank's own, and valid until the next `add` or `reduce`.
        """
        self._window.updates.on_update()
        STREAMS.before_update()
        STREAMS.after_update()
        self._window.stamp = self._review.stamp()
        found = self._window.reduce()
        self._review.settle(self._window.stamps_agree)
        if not found:
            if any(self._window.used):
                return None
            return self._of_no_adds()
        if self._window.norm:
            self._trained.means += 1
            self._gate.on_training(self._trained)
            self._drift.check()
        if PROBE is not None:
            PROBE.update(self, self._means, self.norm)
        return self._shaped(self._means)

    def _of_no_adds(self) -> Any:
        """Return zeros if `skip_bad` has left no rank a row. Otherwise the program is at fault."""
        share = self._window.updates.share()
        if share is None or share.total:
            raise shared_by_all(
                ArgumentError("No rank has added a gradient with a weight above 0 to reduce.")
            )
        self._window.norm = 0.0
        return self._shaped({name: np.zeros_like(mean) for name, mean in self._means.items()})

    def _shaped(self, means: dict[Any, NDArray[Any]]) -> Any:
        means = means | {k: each(means[k]) for k, each in self._converters.items()}
        if self._tree is None:
            return means
        return walk.fill(self._tree, means)
