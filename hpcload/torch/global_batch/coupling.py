"""Connects one optimizer to the operations that span all ranks' rows: BatchNorm, `all_gather`.

`DistributedOptimizer` makes one `Coupling`, and calls it from `backward`, `step` and `close`, on
every rank.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from hpcload.comm.world import World
from hpcload.torch import compat, refusals
from hpcload.torch.backends.backend import Backend
from hpcload.torch.exchange import Exchange
from hpcload.torch.global_batch.gradients import Links
from hpcload.torch.global_batch.layers import Layer, layer_of
from hpcload.torch.global_batch.roots import root_of
from hpcload.torch.global_batch.state import global_batch_of
from hpcload.torch.global_batch.statistics import Statistics
from hpcload.torch.global_batch.strays import WRAPPED, UnwrappedLayers


class Coupling:
    """Gives the model's BatchNorm layers the global batch, if `is_global`. Collective to make."""

    def __init__(
        self,
        world: World,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        is_global: bool,
        reproducible: bool,
        backend: Backend,
    ) -> None:
        batch = global_batch_of(world)
        self._batch = batch
        self.links = batch.part(Links)
        self._statistics = batch.part(Statistics)
        self.links.optimizers.add(optimizer)
        self.reset_clock()
        self._weighs_loss = backend.shards_model
        if backend.group is not None:
            batch.device = backend.group.device
        self._layers: list[Layer] = []
        # One rank needs the same arithmetic as several only if the bits are to repeat.
        takes_over = is_global and (world.size > 1 or reproducible)
        for name, module in model.named_modules():
            if compat.is_batch_norm(module):
                WRAPPED.add(module)
                self._wrap(name, module, takes_over, reproducible)
        self._unwrapped: UnwrappedLayers | None = None
        if is_global and world.size > 1:
            self._unwrapped = UnwrappedLayers(batch.channel)
        if self._layers:
            settle = functools.partial(self._statistics.after_micro_batches, batch)
            batch.updates.after_micro_batches = settle

    def _wrap(self, name: str, module: torch.nn.Module, takes_over: bool, exact: bool) -> None:
        """The latest optimizer to wrap a layer decides what it does."""
        layer = layer_of(module)
        if layer is not None and not (takes_over and layer.batch is self._batch):
            layer.remove()
        if not takes_over:
            return
        if layer is None or not layer.wraps:
            layer = Layer(self._batch, module, name, exact)
        layer.number = self._statistics.add(module)
        layer.reproducible = exact
        layer.wraps += 1
        self._layers.append(layer)

    @contextlib.contextmanager
    def backward(
        self, exchange: Exchange, loss: torch.Tensor | None, weight: float
    ) -> Iterator[tuple[bool, torch.Tensor | None]]:
        """Wrap an `opt.backward` in a world where such operations have run.

        Yields whether the pass adds anything, and the tensor to differentiate in place of `loss`.
        Even with weight 0 it may add the gradient of other ranks' losses with respect to this
        rank's rows, which is weighted already.
        """
        links = self.links
        counts = weight > 0 or self._weighs_loss
        if loss is None:
            yield self._has_crossed(exchange, weight) or counts, None
            return
        root = root_of(self._batch, loss, counts)
        links.crossed_with = None
        links.given_weight = weight
        if self._weighs_loss:
            links.weight = float(weight > 0)
        else:
            links.weight = weight or 1.0
        try:
            yield root is not None, root
        finally:
            links.weight = None

    def _has_crossed(self, exchange: Exchange, weight: float) -> bool:
        """Tell whether what an earlier pass has left holds gradients of other ranks' losses."""
        used = self.links.crossed_with
        if used is None or not exchange.has_new():
            return False
        if used != weight:
            self._batch.channel.fail("opt.backward", refusals.LATE_WEIGHT(given=weight, used=used))
        return True

    def on_step(self) -> None:
        """Call this as `opt.step` begins."""
        self._statistics.settle(self._batch)  # the program may have left its micro-batches early
        self._batch.steps += 1
        self.links.release()

    def reset_clock(self) -> None:
        """Restart the ranks' common clock, once a collective has shown all to be at one step."""
        self._batch.steps = 0
        self._batch.last_layer = None
        self._batch.missed.clear()

    def after_update(self) -> None:
        """Raise if a layer outside the wrapped models has trained. Collective."""
        if self._unwrapped is not None:
            self._unwrapped.after_update()

    def close(self) -> None:
        """Leave the layers as they were, unless another optimizer wraps them."""
        for layer in self._layers:
            if layer.wraps > 1:
                layer.wraps -= 1
            else:
                layer.remove()
        self._layers = []
        self.links.release()
