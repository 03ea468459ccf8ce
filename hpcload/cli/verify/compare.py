"""Find the first step at which two launches differ by more than rounding.

`Verification` makes a `Comparison` of two finished launches. A *gap* is the relative difference of
one value at one step. The *noise* is each value's largest gap between launches that should be
equal.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.cli.verify.trace import Batch, ByRank, StepRecord, Trace, Values
from hpcload.probe.plan import Step
from hpcload.probe.probe import NORM
from hpcload.probe.sketches import Sketch

Kind = Literal["samples", "field", "gradient", "state"]
Noise = dict[tuple[Kind, str], float]  # the greatest gap between launches that should be alike

_KINDS: list[Kind] = ["samples", "field", "gradient", "state"]  # as they come in a step
NOISE_FACTOR = 3
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_FLOAT_ROUNDING = 1e-6


class Tolerance(NamedTuple):
    """Relative gaps. A single one may be a ReLU or a maximum that rounding has tipped over."""

    once: float
    often: float  # in a third of the steps
    residue: float  # what rounding leaves of a gradient that is 0, as a part of the whole one


FINE = Tolerance(0.02, 1e-3, 1e-5)
COARSE = Tolerance(0.05, 0.015, 2e-3)
SAME_SUMS = Tolerance(1e-5, 1e-5, 0.0)


class Gap(NamedTuple):
    """How far one value of a launch is from the reference's."""

    step: Step
    kind: Kind
    name: str
    size: float  # relative; infinite if they cannot be subtracted
    same_bits: bool = False
    detail: str = ""  # in the place of the size
    among_ranks: bool = False  # whether the reference's ranks differ from each other


def _norm(values: NDArray[np.float64]) -> float:
    return float(np.linalg.norm(values))


def _vectors(ranks: ByRank) -> list[NDArray[np.float64]]:
    """Return the sketch of each rank's copy, or the one of all ranks' parts."""
    found = [np.array(each.values) for each in ranks.values() if each.values]
    if found and any(each.partial for each in ranks.values()):
        return [np.sum(found, axis=0)]
    return found


def _digests(ranks: ByRank) -> dict[int, int]:
    return {rank: each.digest for rank, each in ranks.items()}


def _first(ranks: ByRank) -> Sketch:
    return ranks[min(ranks)]


def _ranks_differ(ranks: ByRank) -> bool:
    return not _first(ranks).partial and len(set(_digests(ranks).values())) > 1


def _size(ranks: ByRank | None) -> float:
    return max(map(_norm, _vectors(ranks or {})), default=0.0)


def _distance(one: ByRank, other: ByRank) -> float:
    """Compare each rank with the same rank, or all ranks with a lone one."""
    ours = _vectors(dict(sorted(one.items())))
    theirs = _vectors(dict(sorted(other.items())))
    if not ours or not theirs:
        same = set(_digests(one).values()) == set(_digests(other).values())
        if same or _first(one).partial:
            return 0.0
        return math.inf
    if len({len(each) for each in (*ours, *theirs)}) > 1:
        return math.inf
    if len(ours) != len(theirs):
        return max(_norm(a - b) for a in ours for b in theirs)
    return max(_norm(a - b) for a, b in zip(ours, theirs, strict=True))


def _shown(ranks: ByRank) -> str:
    texts = list(dict.fromkeys(each.text for _, each in sorted(ranks.items())))
    return " or ".join(texts[:3])


def _gap(where: Gap, reference: ByRank, other: ByRank, scale: float, slack: float) -> Gap:
    """Fill in `where`. Of the distance, `slack` is put down to rounding."""
    if _digests(reference) == _digests(other):
        return where._replace(same_bits=True)
    shapes = [tuple(_first(each).shape) for each in (other, reference)]
    if shapes[0] != shapes[1]:
        return where._replace(size=math.inf, detail=f"has shape {shapes[0]} against {shapes[1]}")
    excess = max(_distance(reference, other) - slack, 0.0)
    size = 0.0
    if excess:
        size = excess / scale if scale else math.inf
    detail = ""
    if _first(reference).text and _first(other).text:
        detail = f"is {_shown(other)} against {_shown(reference)}"
    among_ranks = _ranks_differ(reference)
    return where._replace(size=size, detail=detail, among_ranks=among_ranks)


def _missing(where: Gap, is_in_reference: bool) -> Gap:
    detail = "is missing" if is_in_reference else "is only there"
    return where._replace(size=math.inf, detail=detail)


def _samples(batch: Batch) -> Counter[int]:
    return Counter(sample for samples in batch.samples.values() for sample in samples)


class Comparison:
    """The gaps between the launch `other` and its `reference`, in the order of the steps."""

    def __init__(self, reference: Trace, other: Trace, tolerance: Tolerance) -> None:
        self._reference = reference
        self._other = other
        self._tolerance = tolerance
        self._whole_gradient = max(map(self._gradient_norm, reference.steps.values()), default=0.0)
        self.gaps: list[Gap] = []
        self.overflow: Step | None = None  # from which on nothing is compared
        for step in sorted(reference.steps.keys() & other.steps.keys()):
            ours = reference.steps[step]
            theirs = other.steps[step]
            if tolerance is COARSE and bool(ours.gradients) != bool(theirs.gradients):
                self.overflow = step  # of float16, for which a loss scaler skips the update
                break
            self.gaps += self._step_gaps(step, ours, theirs)

    @staticmethod
    def _gradient_norm(record: StepRecord) -> float:
        named = record.gradients.items()
        return math.hypot(*(_size(ranks) for name, ranks in named if not name.startswith(NORM)))

    def _step_gaps(self, step: Step, ours: StepRecord, theirs: StepRecord) -> Iterator[Gap]:
        if len(ours.batches) == len(theirs.batches):
            for number, batch in ours.batches.items():
                yield from self._batch_gaps(step, batch, theirs.batches[number])
        if self._reference.method and self._reference.plan.ranks != self._other.plan.ranks:
            return
        if (ours.aligned and theirs.aligned) or not self._reference.forms:
            yield from self._gradient_gaps(step, ours.gradients, theirs.gradients)
        if ours.state and theirs.state:
            yield from self._state_gaps(step, ours.state, theirs.state)

    def _batch_gaps(self, step: Step, ours: Batch, theirs: Batch) -> Iterator[Gap]:
        expected = _samples(ours)
        found = _samples(theirs)
        if expected != found:
            common = (expected & found).total()
            detail = f"{found.total():,} against {expected.total():,}, with {common:,} in common"
            yield Gap(step, "samples", "", math.inf, detail=detail)
            return
        yield Gap(step, "samples", "", 0.0, same_bits=True)
        for name, ranks in ours.fields.items():
            if name in theirs.fields:
                where = Gap(step, "field", name, 0.0)
                yield _gap(where, ranks, theirs.fields[name], _size(ranks), 0.0)

    def _gradient_gaps(self, step: Step, ours: Values, theirs: Values) -> Iterator[Gap]:
        slack = self._tolerance.residue * self._whole_gradient
        for name in ours | theirs:
            where = Gap(step, "gradient", name, 0.0)
            if name in ours and name in theirs:
                yield _gap(where, ours[name], theirs[name], self._scale(ours, theirs, name), slack)
            elif step != self._other.plan.last:  # which may have been ended between two updates
                yield _missing(where, name in ours)

    def _scale(self, ours: Values, theirs: Values, name: str) -> float:
        """Measure by one process's gradient, where there is one."""
        if self._other.plan.ranks == 1:
            return _size(theirs[name]) or _size(ours[name])
        return _size(ours[name]) or _size(theirs[name])

    def _state_gaps(self, step: Step, ours: Values, theirs: Values) -> Iterator[Gap]:
        for name in ours | theirs:
            where = Gap(step, "state", name, 0.0)
            if name not in ours or name not in theirs:
                yield _missing(where, name in ours)
            elif not self._is_setting(name, ours[name], theirs[name]):
                yield self._state_gap(where, ours[name], theirs[name])

    def _is_setting(self, name: str, ours: ByRank, theirs: ByRank) -> bool:
        """Tell whether training has left a value as it was, as it does a note of the rank count."""
        if self._other.plan.resumes:
            return False
        pairs = (self._reference.entry, ours), (self._other.entry, theirs)
        return all(_digests(entry.get(name, {})) == _digests(now) for entry, now in pairs)

    def _state_gap(self, where: Gap, ours: ByRank, theirs: ByRank) -> Gap:
        """Measure by how far training has moved a value, since that may be a small part of it."""
        size = _size(ours)
        moved = size
        if where.name in self._reference.entry:
            moved = min(_distance(self._reference.entry[where.name], ours), size) or size
        dtype = _first(ours).dtype
        rounding = _ROUNDING.get(dtype, _FLOAT_ROUNDING)
        if "int" in dtype:
            rounding = 0.0
        return _gap(where, ours, theirs, moved, rounding * size)

    def kinds(self) -> set[Kind]:
        """Return what has been compared."""
        return {gap.kind for gap in self.gaps}

    def noise(self) -> Noise:
        """Return the greatest gap of each value, for launches that should have been alike."""
        found: Noise = {}
        for gap in self.gaps:
            size = gap.size
            # A few readings of a clock or the like do not show how far the next may stray.
            if gap.kind == "state" and gap.detail and size > FINE.often:
                size = math.inf
            found[gap.kind, gap.name] = max(size, found.get((gap.kind, gap.name), 0.0))
        return found

    def differences(self, noise: Noise) -> list[Gap]:
        """Return the gaps that count, of the first step and kind that has any. Largest first."""
        tolerance = self._tolerance
        beyond = [
            gap
            for gap in self.gaps
            if gap.size > max(tolerance.often, NOISE_FACTOR * noise.get((gap.kind, gap.name), 0))
        ]
        counts = Counter((gap.kind, gap.name) for gap in beyond)
        steps = len({gap.step for gap in self.gaps})
        often = max(steps / 3, min(steps, 2))
        real = [g for g in beyond if g.size > tolerance.once or counts[g.kind, g.name] >= often]
        if not real:
            return []
        first = min((gap.step, _KINDS.index(gap.kind)) for gap in real)
        together = [gap for gap in real if (gap.step, _KINDS.index(gap.kind)) == first]
        return sorted(together, key=lambda gap: (gap.name.startswith(NORM), -gap.size))
