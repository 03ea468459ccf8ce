"""The options that cannot be combined, in one table."""

from hpcload.errors import ArgumentError
from hpcload.loader.options.records import BatchOptions, ExecutionOptions, OrderOptions

_SETS_THE_ORDER = "{0} sets the order, so {1} cannot."
_NO_THREADS = "pin and timeout apply to threads, and workers=0 has none."
_THREADS_OR_PROCESSES = (
    "workers and pin are for threads, in whose place processes={processes} makes the batches. "
    "Give one or the other."
)
_NOT_OUR_COLLATION = "ragged= directs the loader's own collation, which collate= replaces."

# Two features, as `_features` names them, and the error. It may refer to them as {0} and {1}.
CONFLICTS = [
    ("A mixture", "weights=", _SETS_THE_ORDER),
    ("A mixture", "sampler=", _SETS_THE_ORDER),
    ("A mixture", 'shuffle="local"', _SETS_THE_ORDER),
    ("weights=", "sampler=", _SETS_THE_ORDER),
    ("weights=", "shuffle=False", _SETS_THE_ORDER),
    ("weights=", 'shuffle="local"', _SETS_THE_ORDER),
    ("weights=", 'shuffle="blocks"', _SETS_THE_ORDER),
    ("sampler=", 'shuffle="local"', _SETS_THE_ORDER),
    ("sampler=", 'shuffle="blocks"', _SETS_THE_ORDER),
    ("cost=", 'shuffle="local"', "{0} moves samples between ranks, which {1} never does."),
    ("pad=True", "cost=", "{0} gives all ranks' batches one size, and {1} makes them differ."),
    ("pad=True", "collate=False", "{0} adds a field, which {1} leaves no dict for."),
    ("ragged=", "collate=False", _NOT_OUR_COLLATION),
    ("ragged=", "collate=function", _NOT_OUR_COLLATION),
    ("processes=", "workers=", _THREADS_OR_PROCESSES),
    ("processes=", "pin=True", _THREADS_OR_PROCESSES),
    ("workers=0", "pin=True", _NO_THREADS),
    ("workers=0", "timeout=", _NO_THREADS),
]


def _features(
    order: OrderOptions, batch: BatchOptions, execution: ExecutionOptions
) -> dict[str, bool]:
    """Tell which features are in use."""
    return {
        "A mixture": order.is_mixture,
        "weights=": order.weights is not None,
        "sampler=": order.sampler is not None,
        "cost=": order.cost is not None,
        "shuffle=False": not order.shuffle,
        'shuffle="local"': order.shuffle == "local",
        'shuffle="blocks"': order.shuffle == "blocks",
        "pad=True": batch.pad,
        "ragged=": batch.ragged is not None,
        "collate=False": not batch.collate,
        "collate=function": callable(batch.collate),
        "processes=": execution.processes > 0,
        "workers=": execution.workers is not None,
        "workers=0": execution.workers == 0,
        "pin=True": execution.pin,
        "timeout=": execution.timeout is not None,
    }


def refuse_conflicts(order: OrderOptions, batch: BatchOptions, execution: ExecutionOptions) -> None:
    """Raise ArgumentError for the first pair in `CONFLICTS` that is in use."""
    in_use = _features(order, batch, execution)
    for first, second, message in CONFLICTS:
        if in_use[first] and in_use[second]:
            raise ArgumentError(message.format(first, second, processes=execution.processes))
