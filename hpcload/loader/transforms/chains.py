"""The user's transforms, and their random numbers: a function of seed, epoch, sample and field."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError, DataError
from hpcload.kernels.keyed_random import KeyedBits, keys
from hpcload.loader.transforms.steps import Plan, Step, check_layouts, planned
from hpcload.store.schema import FieldInfo, Indices, Name


class _Draws(threading.local):
    def __init__(self) -> None:
        bits = KeyedBits()
        self.key, self.rng = bits.key, np.random.Generator(bits)


draws = _Draws()


def _for_numba(value: Any) -> Any:
    """Return a tensor or an image as an array, and refuse the dtype that Numba lacks."""
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        value = value if isinstance(value, np.generic) else np.asarray(value)
        if value.dtype == np.float16:
            raise DataError("Numba has no float16. Convert the row first, in a Python transform.")
    return value


def _is_compiled(transform: Any) -> bool:
    if isinstance(transform, Step):
        return transform.compiles
    return hasattr(transform, "nopython_signatures")  # without importing Numba


class Chain:
    """The transforms of one field, or with None of the whole sample.

    `key` is how the user named it, alone or in a tuple, and decides the random numbers. A mask has
    the chain of its `image`. `plan` is the built-in steps that come first, and `rest` the others.
    """

    def __init__(
        self,
        key: object,
        field: Name | None,
        transforms: tuple[Callable[..., Any], ...],
        image: "Chain | None" = None,
    ) -> None:
        self.key, self.field, self.image, self._transforms = key, field, image, transforms
        self.grouped = key != field
        self._purpose = xxhash.xxh32_intdigest(repr(key).encode())
        self._stages = stages = planned(transforms, mask=image is not None)
        self.plan: Plan | None = stages[0] if isinstance(stages[0], Plan) else None
        self.rest = transforms[len(self.plan.steps) if self.plan else 0 :]
        self.in_python = [s for s in transforms if not (isinstance(s, Step) or _is_compiled(s))]
        self.makes_images = any(isinstance(s, Step) and (s.mode or s.height) for s in transforms)
        self.ends_built_in = isinstance(stages[-1], Plan)
        # A function may draw more for an image than for its mask, so what follows it starts anew.
        self._restarts = {
            k
            for k, before in enumerate(stages[:-1], 1)
            if self.grouped and type(before) is not Plan
        }

    @functools.cached_property
    def ungrouped(self) -> "Chain":
        """The chain for samples in which `key` is the name of one field."""
        return Chain(self.key, cast(Name, self.key), self._transforms)

    def keys(self, seed: int, epoch: int, drawn: Indices) -> NDArray[np.uint64]:
        """Return the key of each draw's random numbers."""
        return keys(seed, epoch, self._purpose, drawn)

    def takes_whole(self, form: FieldInfo) -> bool:
        """Tell whether the chain can run over many rows of a field with no Python for each."""
        even = self.plan.keeps_one_shape(form) if self.plan else not form.ragged
        compiles = form.dtype != np.float16 and all(map(_is_compiled, self.rest))
        return even and not self._restarts and (compiles or not self.rest)

    def apply(self, key: np.uint64, value: Any) -> tuple[Any, list[tuple[int, int]]]:
        """Return the result for one value, and the heights and widths that built-in steps met."""
        draws.key[0], sizes = key, []
        for k, stage in enumerate(self._stages):
            if k in self._restarts:
                draws.key[0] = xxhash.xxh3_64_intdigest(key.tobytes(), k)
            if isinstance(stage, Plan):
                value, size = stage.run(value, draws.rng)
                sizes.append(size)
            else:
                value = stage(_for_numba(value) if _is_compiled(stage) else value, draws.rng)
        return value, sizes

    def misfit(self, own: Any, images: Any) -> DataError:
        """Return the error for a mask of another height and width than its image."""
        assert self.image is not None
        return DataError(
            f"fields that are transformed together need one height and width, but "
            f"{self.image.field!r} has {images} and {self.field!r} has {own}."
        )


def chains(transform: Any) -> list[Chain]:
    """Check the loader's `transform` argument. An image's chain comes right before its masks'."""
    if transform is None:
        return []
    found, by_field = [], dict[Any, list[Any]]()
    for key, given in transform.items() if isinstance(transform, Mapping) else [(None, transform)]:
        transforms = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(map(callable, transforms)):
            raise ArgumentTypeError(
                f"A transform is a function of (value, rng), or a list of them, not {given!r}."
            )
        # A tuple that repeats a name is no group, and can only be one field's name.
        fields = key if isinstance(key, tuple) and 0 < len(key) == len(set(key)) else (key,)
        for field in fields:
            by_field.setdefault(field, []).extend((*transforms, None))  # no plan spans two keys
            check_layouts(by_field[field])
        if transforms:
            image = Chain(key, fields[0], transforms)
            found += [image, *(Chain(key, mask, transforms, image) for mask in fields[1:])]
    return found
