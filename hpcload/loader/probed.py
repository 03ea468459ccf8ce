"""A pass over a loader under `hpcload verify`."""

from typing import Any

from hpcload.loader.iterator import LoaderIterator
from hpcload.loader.pipeline import Pipeline
from hpcload.probe.draws.draws import DRAWS
from hpcload.probe.jitter import jitter
from hpcload.probe.probe import Probe
from hpcload.store.ragged import Ragged
from hpcload.store.schema import Indices
from hpcload.trees import walk
from hpcload.trees.arrays import is_array


def _children(node: Any) -> walk.Children | None:
    return None if isinstance(node, list) else walk.children(node)  # a list holds rows


def _fields(batch: Any, count: int) -> dict[str, Any]:
    found = {}
    for path, rows in walk.leaves(batch, _children):
        has_rows = isinstance(rows, Ragged) or (is_array(rows) and rows.ndim > 0)
        if has_rows and len(rows) >= count:
            found[repr(walk.name_of(path)) if path else "the rows"] = rows
    return found


def report(probe: Probe, pipeline: Pipeline, batch: Any, samples: Indices) -> None:
    """Tell the probe of a batch that the program is given.

    Values are reported only if the loader stacks the samples. What the program's own `collate`
    makes of them may well depend on which share a rank.
    """
    fields = _fields(batch, len(samples)) if pipeline.stacks else {}
    probe.deliver(pipeline.position, samples, fields)
    if probe.plan.control:
        for rows in fields.values():
            jitter(rows.values if isinstance(rows, Ragged) else rows)


class ProbedIterator(LoaderIterator):
    """Reports each batch. Its own draws, which no rank count changes, are left as they are."""

    def __init__(self, probe: Probe, pipeline: Pipeline, in_steps: bool) -> None:
        self._probe = probe
        with DRAWS.aside():
            super().__init__(pipeline, in_steps)

    def __next__(self) -> Any:
        with DRAWS.aside():
            batch = super().__next__()
        assert self._pipeline.latest is not None
        epoch, position, _ = self._pipeline.latest
        report(self._probe, self._pipeline, batch, epoch.share(position))
        return batch
