"""The built-in image steps. A `Step` only describes one, and consecutive steps are fused."""

import enum
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError
from hpcload.kernels.images import Renderer
from hpcload.loader.transforms import numba_steps
from hpcload.loader.transforms.decoder import WIDE, Decoder
from hpcload.store.schema import FieldInfo

_NEVER_DRAWN = np.random.default_rng(0)
_MOST_CHANNELS = 4  # of an image file


class Kind(enum.IntEnum):
    """The type of a step. The first four are numbered as in `kernels/windows.pxd`."""

    CROP, FLIP, RESIZED_CROP, CENTER_CROP, DECODE = range(5)


@dataclass(frozen=True, repr=False)
class Step:
    """A built-in transform, called with (image, rng). One that draws no numbers needs no rng."""

    kind: Kind
    channels_first: bool
    height: int = 0
    width: int = 0
    padding: int = 0
    probability: float = 0
    resize: int = 0
    scale: tuple[float, float] = (0, 0)
    log_ratio: tuple[float, float] = (0, 0)
    mode: str | None = None

    def __call__(self, image: Any, rng: np.random.Generator | None = None) -> NDArray[Any]:
        if rng is None and self.kind in (Kind.DECODE, Kind.CENTER_CROP):
            rng = _NEVER_DRAWN
        if not isinstance(rng, np.random.Generator):
            raise ArgumentTypeError(
                f"{self!r} takes (image, rng), with a numpy.random.Generator, not {rng!r:.80}."
            )
        return _fused_alone(self).run(image, rng)[0]

    def __repr__(self) -> str:
        size = self.height, self.width
        ratio = tuple(float(f"{math.exp(each):.12g}") for each in self.log_ratio)
        call = {
            Kind.CROP: f"random_crop({self.height}, {self.width}, padding={self.padding}",
            Kind.FLIP: f"random_flip({self.probability}",
            Kind.RESIZED_CROP: f"random_resized_crop({size}, scale={self.scale}, ratio={ratio}",
            Kind.CENTER_CROP: f"center_crop({size}, resize={self.resize or None}",
            Kind.DECODE: f"decode_image({self.mode!r}",
        }[self.kind]
        if self.channels_first:
            call += ", channels_first=True"
        return f"{call})"

    def numbers(self) -> tuple[float, ...]:
        """Return the step as `kernels/windows.pxd` lays it out."""
        own = self.kind, self.height, self.width, self.padding, self.probability, self.resize
        return *own, *self.scale, *self.log_ratio

    @property
    def compiles(self) -> bool:
        """Whether a Numba kernel can call this step, through `kernel`."""
        return self.kind in (Kind.CROP, Kind.FLIP)

    @property
    def kernel(self) -> numba_steps.Transform:
        """The step as a Numba kernel. Raises `ArgumentTypeError` unless it `compiles`."""
        if not self.compiles:
            raise ArgumentTypeError(
                "Of the built-in steps, a Numba kernel can call random_crop and random_flip. Put "
                "the others in the list of transforms, before or after your kernel."
            )
        if self.kind == Kind.FLIP:
            return numba_steps.flip_kernel(self.probability, self.channels_first)
        return numba_steps.crop_kernel(self.height, self.width, self.padding, self.channels_first)

    @property
    def _numba_type_(self) -> Any:  # Numba's hook for typing a global that a kernel refers to
        import numba

        return numba.typeof(self.kernel)


def _sample_fields(value: Any) -> list[Any]:
    """Return the field names of a whole sample, such as (image, label), or none for an array."""
    if isinstance(value, tuple) and len(set(map(np.shape, value))) > 1:
        return list(range(len(value)))
    if isinstance(value, Mapping):
        return list(value)
    return []


def _check_bytes(row: NDArray[Any]) -> None:
    if row.ndim != 1 or row.dtype != np.uint8:
        raise DataError(f"decode_image takes a file's bytes, not {row.dtype} of shape {row.shape}.")


class FusedSteps:
    """Consecutive built-in steps, which copy the pixels once. Thread-safe.

    A `mask` keeps its values: it gets no colour conversion, and is resized by nearest neighbour.
    """

    def __init__(self, steps: Sequence[Step], mask: bool) -> None:
        self.steps = steps
        self._mask = mask
        self._decoder = None
        if steps[0].mode:
            self._decoder = Decoder(None if mask else steps[0].mode)
        self._is_wide = steps[0].mode == WIDE and not mask
        self.channels_first = any(step.channels_first for step in steps)
        resizes = any(step.kind == Kind.RESIZED_CROP or step.resize for step in steps)
        self._blends = resizes and not mask
        table = [step.numbers() for step in steps if step.kind != Kind.DECODE]
        self._table = np.array(table, np.float64).reshape(-1, len(steps[0].numbers()))

    def decodes(self, ndim: int) -> bool:
        """Tell whether the kernel must decode rows of `ndim` axes."""
        if self._decoder is None:
            return False
        # A mask may be stored as an array beside an image file, and 16-bit grey is decoded earlier.
        may_be_array = self._mask or self._is_wide
        return not (may_be_array and ndim > 1)

    def keeps_one_shape(self, form: FieldInfo) -> bool:
        """Tell whether the kernel can give all rows of a field the same shape."""
        if self._is_wide:
            return False
        if self.decodes(len(form.shape) + form.ragged):
            return any(step.height for step in self.steps)
        return not form.ragged

    def renderer(self, row: NDArray[Any], rng: np.random.Generator) -> Renderer:
        """Return the kernel for rows like this one. Raises `DataError` if the steps do not fit."""
        decodes = self.decodes(row.ndim)
        if decodes:
            _check_bytes(row)
        elif row.ndim < 2 or row.dtype.hasobject:
            raise DataError(
                f"a crop or flip needs an image with a height and a width, not {row.dtype} of "
                f"shape {row.shape}. For a file's bytes, begin with decode_image()."
            )
        elif self._blends and row.dtype != np.uint8:
            raise DataError(
                f"resizing takes uint8, not {row.dtype}. Convert after the resize, or crop "
                "with random_crop."
            )
        elif row.ndim == 3 and not all(step.compiles for step in self.steps):
            if self.channels_first:
                channels, _, length = row.shape
            else:
                length, _, channels = row.shape
            if length <= _MOST_CHANNELS < channels:
                raise DataError(
                    f"{self.steps[-1]!r} would take an image of shape {row.shape} to have "
                    f"{channels} channels. Give it channels_first={not self.channels_first}."
                )
        decoder = self._decoder if decodes else None
        return Renderer(self._table, decoder, self.channels_first, self._mask, rng.bit_generator)

    def run(self, image: Any, rng: np.random.Generator) -> tuple[NDArray[Any], tuple[int, int]]:
        """Return the result for one image, and the image's original height and width."""
        if isinstance(image, bytes):
            image = np.frombuffer(image, np.uint8)
        fields = _sample_fields(image)
        if fields:
            raise DataError(
                f"{self.steps[0]!r} takes one image, not a sample with the fields {fields}. "
                f"Name the field, as in transform={{{fields[0]!r}: steps}}."
            )
        row = np.ascontiguousarray(image)
        if self._is_wide:
            row = self._decode_wide(row)
        renderer = self.renderer(row, rng)
        return renderer.one(row), (renderer.height, renderer.width)

    def _decode_wide(self, row: NDArray[Any]) -> NDArray[Any]:
        """Decode 16-bit grey here, since the kernel decodes only to uint8."""
        assert self._decoder is not None
        _check_bytes(row)
        pixels = self._decoder(row.tobytes())
        if self.channels_first:
            return pixels[None, :, :, 0]
        return pixels


@functools.lru_cache(64)
def _fused_alone(step: Step) -> FusedSteps:
    return FusedSteps((step,), False)


def _can_fuse(step: Any, run: Sequence[Any]) -> bool:
    """Tell whether `step` can be appended to a run of transforms."""
    if not isinstance(step, Step) or not isinstance(run[0], Step):
        return False
    if step.kind == Kind.DECODE:
        return False
    return run[0].kind == Kind.DECODE or step.channels_first == run[0].channels_first


def fuse(transforms: Sequence[Any], mask: bool) -> list[Any]:
    """Return the transforms with each run of built-in steps as one `FusedSteps`."""
    runs: list[list[Any]] = []
    for each in transforms:
        if runs and _can_fuse(each, runs[-1]):
            runs[-1].append(each)
        else:
            runs.append([each])
    stages = []
    for run in runs:
        if isinstance(run[0], Step):
            stages.append(FusedSteps(run, mask))
        else:
            stages.append(run[0])
    return stages


def check_layouts(transforms: Sequence[Any]) -> None:
    """Refuse steps that would take an image's channels for its height or width.

    A function between two steps may move the channels to the front. Nothing is assumed of
    `random_crop` and `random_flip` alone, whose two layouts also serve to pick an array's axes.
    """
    if all(each.compiles for each in transforms if isinstance(each, Step)):
        return
    stages = enumerate(fuse(transforms, False))
    fused = [(place, stage) for place, stage in stages if isinstance(stage, FusedSteps)]
    for (place, before), (next_place, after) in itertools.pairwise(fused):
        if before.channels_first == after.channels_first:
            continue
        if before.channels_first or next_place == place + 1:
            raise ArgumentError(
                "Some of a field's steps have channels_first=True and others do not, which would "
                "crop or flip the wrong axes. Give it to each step that does not directly follow "
                "decode_image and its steps."
            )
