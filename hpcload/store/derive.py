"""Fields that a user's function makes from those of a store."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentTypeError, DataError, HpcloadError
from hpcload.kernels.shards import block
from hpcload.store.coding import CodeWatch
from hpcload.store.ragged import join_rows
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Name, Values, cuts
from hpcload.store.sources.arrays import array_field
from hpcload.store.sources.inputs import InputField, Inputs, check_fields, common_info, progress_bar
from hpcload.store.sources.spool import Spool

# A call has a 64th of the rows, within these bounds. The rank count has no say, so that a function
# that looks at its rows together gives the same on any.
_CALLS, _LEAST_ROWS, _MOST_ROWS = 64, 16, 1024
_TEXT = FieldInfo(np.dtype(np.uint8), (), ragged=True)


class _Made:
    """One field of the rows that this rank has made."""

    def __init__(self) -> None:
        self.spool, self.sure = Spool(), False
        self.form: FieldInfo | None = None

    def add(self, name: Name, given: Any, count: int) -> Values:
        """Keep the rows of one call, and return them as an array or a Ragged."""
        form, rows = array_field(name, given)
        if form is None or len(rows) != count:
            raise DataError(
                f"field {name!r} has {len(rows):,} rows, not the {count:,} given. To leave rows "
                "out, use subset; to cut them up, packed."
            )
        rows = join_rows(rows) if isinstance(rows, list) else rows
        packed = form.to_bytes(rows)
        sure = len(packed.values) > 0 or not form.ragged
        if self.form and (
            form.ragged != self.form.ragged or (sure and self.sure and form != self.form)
        ):
            raise DataError(f"field {name!r} is {form}, but was {self.form} for earlier rows.")
        if not self.sure:
            self.form, self.sure = form, sure
        self.spool.add(packed.values, packed.lengths)
        return form.from_bytes(packed)


def _cause(error: BaseException, rows: Rows) -> str:
    """Describe an error of the function. Taking text for `str` is the commonest."""
    if isinstance(error, HpcloadError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError | AttributeError | ValueError) and _TEXT in rows.schema.values():
        text += " (Text comes as UTF-8 bytes: use row.tobytes().decode() on each row.)"
    return text


def derive(channel: Channel, rows: Rows, function: Callable[[Any], Any]) -> Inputs:
    """Call `function` on this rank's block of `rows`. Collective."""
    what, n = "store.map", len(rows)
    with channel.together(what) as details:
        rows.check_unmixed()
        if not callable(function):
            raise ArgumentTypeError(f"map takes a function of a dict of rows, not {function!r}.")
        if not n:
            raise DataError("The store is empty, so the fields that map would give are unknown.")
        details["data"] = rows
    fitting = (info.piece_rows for info in rows.schema.values() if not info.ragged)
    step = min(max(n // _CALLS, _LEAST_ROWS), _MOST_ROWS, *fitting)
    blocks = (block(-(-n // step), channel.size, rank) for rank in range(channel.size))
    bounds = [(min(first * step, n), min(last * step, n)) for first, last in blocks]
    counts = [stop - start for start, stop in bounds]
    mine: dict[Name, _Made] = {}
    watch = CodeWatch(rows.schema)
    with channel.together(what), progress_bar(channel, "mapping", counts[channel.rank]) as bar:
        for start, stop in cuts(*bounds[channel.rank], step):
            taken = rows.take(np.arange(start, stop), False)
            codes = watch.codes_of(taken)
            try:
                made = function(taken)
                check_fields(made := dict(made) if isinstance(made, Mapping) else made)
                mine = mine or {name: _Made() for name in made}
                if made.keys() != mine.keys():
                    raise DataError(f"it gave the fields {list(made)}, not {list(mine)}.")
                for name, field in mine.items():
                    watch.see(codes, name, field.add(name, made[name], stop - start))
            except (Exception, SystemExit) as error:
                text = f"map failed on rows {start:,} to {stop - 1:,}: {_cause(error, rows)}"
                raise DataError(text) from error
            channel.beats += 1
            bar.update(stop - start)
    everyone = channel.gather(what, {name: (f.form, f.sure) for name, f in mine.items()})
    with channel.together(what):
        if mine and mine.keys() != everyone[0].keys():
            raise DataError(
                f"map gave the fields {list(mine)} from row {bounds[channel.rank][0]:,} on, not "
                f"{list(everyone[0])}."
            )
    coding = watch.conclude(channel.gather(what, watch))
    fields = {}
    for name in everyone[0]:
        form = common_info(channel, name, [told[name] for told in everyone if told])
        form = form._replace(categories=coding.kept.get(name))
        fields[name] = InputField(
            form, functools.partial((mine.get(name) or _Made()).spool.rows, form)
        )
    return Inputs(what, fields, counts, coding)
