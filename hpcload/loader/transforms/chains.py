"""Each field's list of transforms, and the random numbers that they get.

Those are a function of seed, epoch, sample and field, and so the same on any rank or thread.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError, DataError
from hpcload.kernels.keyed_random import KeyedBits, keys
from hpcload.loader.transforms.steps import FusedSteps, Step, check_layouts, fuse
from hpcload.store.schema import FieldInfo, Indices, Name


class _ThreadGenerator(threading.local):
    """Each thread's `rng` for transforms. Writing to `key[0]` reseeds it."""

    def __init__(self) -> None:
        bits = KeyedBits()
        self.key = bits.key
        self.rng = np.random.Generator(bits)


thread_generator = _ThreadGenerator()


def _for_numba(value: Any) -> Any:
    """Return a tensor or an image as an array, and refuse the dtype that Numba lacks."""
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        if not isinstance(value, np.generic):
            value = np.asarray(value)
        if value.dtype == np.float16:
            raise DataError("Numba has no float16. Convert the row first, in a Python transform.")
    return value


def _is_compiled(transform: Any) -> bool:
    if isinstance(transform, Step):
        return transform.compiles
    return hasattr(transform, "nopython_signatures")  # without importing Numba


class Chain:
    """The transforms of one field, or of the whole sample if `field` is None. Thread-safe.

    `key` is the user's key in `transform=`, a name or a tuple of names, and seeds the random
    numbers. In a tuple the first field is the image and the rest are masks, whose chains refer to
    its chain as `image`. `fused` is the leading built-in steps, if any, and `rest` all after those.
    """

    def __init__(
        self,
        key: object,
        field: Name | None,
        transforms: tuple[Callable[..., Any], ...],
        image: "Chain | None" = None,
    ) -> None:
        self.key = key
        self.field = field
        self.image = image
        self.grouped = key != field
        self._transforms = transforms
        self._purpose = xxhash.xxh32_intdigest(repr(key).encode())
        self._stages = fuse(transforms, mask=image is not None)
        self.fused: FusedSteps | None = None
        self.rest = transforms
        if isinstance(self._stages[0], FusedSteps):
            self.fused = self._stages[0]
            self.rest = transforms[len(self.fused.steps) :]
        steps = [each for each in transforms if isinstance(each, Step)]
        functions = [each for each in transforms if not isinstance(each, Step)]
        self.in_python = [each for each in functions if not _is_compiled(each)]
        self.makes_images = any(step.mode or step.height for step in steps)
        self.ends_built_in = isinstance(self._stages[-1], FusedSteps)
        # A function may draw more numbers for an image than for its mask, so reseed after each.
        self._reseeded_stages = set()
        if self.grouped:
            for place, previous in enumerate(self._stages[:-1], 1):
                if not isinstance(previous, FusedSteps):
                    self._reseeded_stages.add(place)

    @functools.cached_property
    def ungrouped(self) -> "Chain":
        """The chain for samples in which `key` is the name of one field."""
        return Chain(self.key, cast(Name, self.key), self._transforms)

    def keys(self, seed: int, epoch: int, drawn: Indices) -> NDArray[np.uint64]:
        """Return the generator key for each of the `drawn` samples."""
        return keys(seed, epoch, self._purpose, drawn)

    def takes_whole(self, form: FieldInfo) -> bool:
        """Tell whether the chain can run over many rows of a field with no Python for each."""
        if self._reseeded_stages:
            return False
        rest_compiles = form.dtype != np.float16 and all(map(_is_compiled, self.rest))
        if self.rest and not rest_compiles:
            return False
        if self.fused:
            return self.fused.keeps_one_shape(form)
        return not form.ragged

    def apply(self, key: np.uint64, value: Any) -> tuple[Any, list[tuple[int, int]]]:
        """Return the result for one value, and the image size at each run of built-in steps."""
        thread_generator.key[0] = key
        sizes = []
        for place, stage in enumerate(self._stages):
            if place in self._reseeded_stages:
                thread_generator.key[0] = xxhash.xxh3_64_intdigest(key.tobytes(), place)
            if isinstance(stage, FusedSteps):
                value, size = stage.run(value, thread_generator.rng)
                sizes.append(size)
            elif _is_compiled(stage):
                value = stage(_for_numba(value), thread_generator.rng)
            else:
                value = stage(value, thread_generator.rng)
        return value, sizes

    def misfit(self, own: Any, images: Any) -> DataError:
        """Return the error for a mask of another height and width than its image."""
        assert self.image is not None
        return DataError(
            f"fields that are transformed together need one height and width, but "
            f"{self.image.field!r} has {images} and {self.field!r} has {own}."
        )


def _fields_of(key: Any) -> tuple[Any, ...]:
    """Return the fields that a key of `transform=` names."""
    # A tuple that repeats a name is no group, and can only be one field's name.
    if isinstance(key, tuple) and 0 < len(key) == len(set(key)):
        return key
    return (key,)


def _as_tuple(given: Any) -> tuple[Callable[..., Any], ...]:
    transforms = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, transforms)):
        raise ArgumentTypeError(
            f"A transform is a function of (value, rng), or a list of them, not {given!r}."
        )
    return transforms


def chains(transform: Any) -> list[Chain]:
    """Check the loader's `transform` argument. An image's chain comes right before its masks'."""
    if transform is None:
        return []
    if not isinstance(transform, Mapping):
        transform = {None: transform}
    found = []
    by_field: dict[Any, list[Any]] = {}
    for key, given in transform.items():
        transforms = _as_tuple(given)
        fields = _fields_of(key)
        for field in fields:
            # The None keeps steps that were given under different keys from being fused.
            by_field.setdefault(field, []).extend((*transforms, None))
            check_layouts(by_field[field])
        if transforms:
            image = Chain(key, fields[0], transforms)
            found.append(image)
            found.extend(Chain(key, mask, transforms, image) for mask in fields[1:])
    return found
