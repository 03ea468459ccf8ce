"""Align the draws of PyTorch's operators, as `hpcload.probe.draws.draws` describes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpcload.probe.draws.draws import DRAWS, ORDER
from hpcload.torch import compat

Arguments = dict[str, Any]

# With numbers for parameters these only fill a shape. `_like` and a last `_` are left off.
_FILLS = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "uniform"}
_FILLS |= {"rand", "randint", "randn", "random"}
_BY_ELEMENT = "bernoulli", "binomial", "normal", "poisson", "_standard_gamma"
_BY_ROW = "multinomial", "_sample_dirichlet"
_RATES = "dropout_p", "dropout"  # of fused attention and recurrent layers
_BLOCK = 64  # kernels make the last numbers of a shorter draw in another way


def _device(given: Arguments) -> torch.device:
    if given.get("device"):
        return torch.device(given["device"])
    for each in given.values():
        if isinstance(each, torch.Tensor):
            return each.device
    return torch.device("cpu")


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = torch.default_generator
    if device.type == "cuda":
        index = device.index
        if index is None:
            index = torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def _call(op: Any, given: Arguments, seed: int) -> Any:
    with _seeded(_device(given), seed):
        return op(**given)


def _fill(op: Any, given: Arguments, seed: int) -> Any:
    drawn = _call(op, given, seed)
    width = DRAWS.width(drawn.shape)
    DRAWS.note(width)
    length = (width // _BLOCK + 2) * _BLOCK
    if "size" in given:
        one_row: Arguments = {"size": [length]}
    else:
        one_row = {"self": drawn.new_empty(length)}
    row = _call(op, given | one_row, seed)
    if not drawn.ndim:
        return drawn.copy_(row[0])
    return drawn.copy_(row[:width])


def _row_by_row(op: Any, given: Arguments, seed: int, by_element: bool) -> Any:
    """Serve distributions whose parameters are tensors."""
    names = [name for name, each in given.items() if isinstance(each, torch.Tensor)]
    tensors = [given[name] for name in names]
    shape = np.broadcast_shapes(*(each.shape for each in tensors))
    width = DRAWS.width(shape) if by_element else shape[-1]
    DRAWS.note(width)
    tables = [each.expand(shape).reshape(-1, width).clone() for each in tensors]
    rows = [
        _call(op, given | dict(zip(names, parameters, strict=True)), seed)
        for parameters in zip(*tables, strict=True)
    ]
    drawn = torch.stack(rows).reshape(shape if by_element else (*shape[:-1], -1))
    if op.overloadpacket.__name__.endswith("_"):
        return given["self"].copy_(drawn)
    return drawn


def _order(op: Any, given: Arguments, seed: int) -> Any:
    DRAWS.note(ORDER)
    drawn = _call(op, given, seed)
    if DRAWS.mode == "flat" and len(drawn):
        drawn.fill_(drawn[0].clone())
    return drawn


def _dropout(given: Arguments, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace `native_dropout`, the fused kernel that GPUs use."""
    values = given["input"]
    kept = 1 - given["p"]
    blank = {"self": torch.empty_like(values), "p": kept}
    mask = _fill(torch.ops.aten.bernoulli_.float, blank, seed)
    return values * mask / (kept or 1), mask.bool()


def _aligned(op: Any, given: Arguments, tensors: list[torch.Tensor]) -> Any:
    """Return None for a draw that cannot be aligned."""
    full_name = op.overloadpacket.__name__
    name = full_name.removesuffix("_like").removesuffix("_")
    if "out" in given or any(
        type(each) is not torch.Tensor or not each.numel() for each in tensors
    ):
        return None
    templates = int(name != full_name or (name == "bernoulli" and "p" in given))
    if name in _FILLS and len(tensors) == templates:
        return _fill(op, given, DRAWS.seed())
    if name == "randperm" or (name == "multinomial" and tensors[0].ndim == 1):
        return _order(op, given, DRAWS.seed())
    if name in _BY_ELEMENT or name in _BY_ROW:
        return _row_by_row(op, given, DRAWS.seed(), name in _BY_ELEMENT)
    if name == "native_dropout":
        return _dropout(given, DRAWS.seed())
    return None


def draw(op: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Take the place of a call to an operator that may draw."""
    given = compat.name_arguments(op, args, kwargs)
    tensors = [each for each in given.values() if isinstance(each, torch.Tensor)]
    is_first_weights = bool(tensors) and isinstance(tensors[0], torch.nn.Parameter)
    if is_first_weights and op.overloadpacket.__name__.endswith("_"):
        return op(*args, **kwargs)
    if given.get("train") is False or _device(given).type == "meta":
        return op(*args, **kwargs)
    if any(name in _RATES for name in compat.argument_names(op)):
        return op(**given | {name: 0.0 for name in _RATES if name in given})
    own = given.get("generator")
    DRAWS.note_real(torch.rand((), generator=own, device=_device(given)).item())
    if own is not None:
        given["generator"] = None
    drawn = None
    if DRAWS.aligns:
        drawn = _aligned(op, given, tensors)
    if drawn is None:
        return _call(op, given, DRAWS.seed(can_align=False))
    return drawn
